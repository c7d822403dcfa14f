// Random programs, eager and compiled, against the oracle. WARMFUSE_TEST_PROGRAMS sets how many run, and
// WARMFUSE_TEST_SEED the seed of the first.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <exception>
#include <optional>
#include <string>

#include "random_program.h"
#include "support/error.h"
#include "testing.h"
#include "warmfuse/autograd.h"
#include "warmfuse/ops.h"

namespace warmfuse::test {
namespace {

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

using Step = std::function<Tensors(const Tensors& inputs)>;

/// The results of one step on fresh inputs, and then the inputs as it left them.
Tensors run(const RandomProgram& program, DType dtype, const Step& step) {
  const Tensors inputs = program.make_inputs(dtype);
  manual_seed(program.seed);
  Tensors results = step(inputs);
  results.insert(results.end(), inputs.begin(), inputs.end());
  return results;
}

/// Says how `actual` differs from `expected`, if it does. A tensor may be off by a share of its largest magnitude (or
/// of 1, as it may be a difference of larger values), plus a multiple of what rounding cost the oracle itself,
/// which shows against `precise`.
std::optional<std::string> difference(const Tensor& actual, const Tensor& expected, const Tensor& precise) {
  if (!actual.defined() || !expected.defined() || actual.dtype() != expected.dtype() ||
      actual.shape() != expected.shape()) {
    const auto same = all_close(actual, expected, 0);
    return same ? std::nullopt : std::optional<std::string>(same.message());
  }
  const std::vector<double> got = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  const std::vector<double> exact = precise.to_vector<double>();
  double largest = 1;
  double rounding = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    largest = std::max(largest, std::abs(wanted[i]));
    rounding = std::max(rounding, std::abs(wanted[i] - exact[i]));
  }
  const double allowed = ((expected.dtype() == DType::Float64 ? 1e-9 : 1e-4) * largest) + (30 * rounding);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (std::abs(got[i] - wanted[i]) <= allowed) continue;
    return fmt::format("element {} of {} is {}, expected {} within {:.2}", i, expected.shape(), got[i], wanted[i],
                       allowed);
  }
  return std::nullopt;
}

/// The second call of `step` under Capture::Once.
Tensors replay(const RandomProgram& program, const Step& step, const Tensors& inputs) {
  const Tensors fresh = program.make_inputs(program.dtype);
  // A replayed function may not update its arguments, so an updating step refers to its inputs, as to a module's.
  const auto once = jit([&](const Tensors& arguments) { return step(program.updates ? inputs : arguments); },
                        {.capture = Capture::Once});
  once(fresh);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto guard = no_grad();
    if (!equal(inputs[i], fresh[i])) inputs[i].copy_(fresh[i]);
  }
  manual_seed(program.seed);
  return once(program.updates ? fresh : inputs);
}

/// Runs the program in every way, and describes the first that goes wrong.
std::optional<std::string> find_fault(const RandomProgram& program) {
  const Step forward = [&](const Tensors& inputs) { return program.forward(inputs); };
  const Step whole = [&](const Tensors& inputs) { return program.finish(inputs, forward(inputs)); };
  std::vector<std::pair<const char*, Step>> ways = {
      {"eager", whole},
      {"compiled", jit(whole)},
      {"with only the forward compiled",
       [&](const Tensors& inputs) { return program.finish(inputs, jit(forward)(inputs)); }},
  };
  if (!program.reads_values()) {
    ways.emplace_back("replayed", [&](const Tensors& inputs) { return replay(program, whole, inputs); });
  }

  const char* current = "by the oracle";
  try {
    const Tensors expected = by_oracle(run, program, program.dtype, whole);
    const Tensors precise = by_oracle(run, program, DType::Float64, whole);
    for (const auto& [name, step] : ways) {
      current = name;
      const Tensors actual = run(program, program.dtype, step);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        if (const auto fault = difference(actual.at(i), expected[i], precise[i])) {
          return fmt::format("{}: result {}: {}", name, i, *fault);
        }
      }
    }
  } catch (const std::exception& error) {
    return fmt::format("{}: {}", current, error.what());
  }
  return std::nullopt;
}

/// Drops what it can of a faulty program: the update, orders of derivative, and outputs, which move to their operands.
RandomProgram shrink(const RandomProgram& program) {
  std::vector<RandomProgram> smaller;
  if (program.updates) smaller.emplace_back(program).updates = false;
  if (program.order > 0) --smaller.emplace_back(program).order;
  for (const RandomProgram::Id output : program.outputs) {
    if (program.outputs.size() > 1) std::erase(smaller.emplace_back(program).outputs, output);
    for (const RandomProgram::Id operand : program.values[output].operands) {
      if (program.values[operand].make || std::ranges::count(program.outputs, operand) > 0) continue;
      std::ranges::replace(smaller.emplace_back(program).outputs, output, operand);
    }
  }
  const auto faulty =
      std::ranges::find_if(smaller, [](const RandomProgram& other) { return find_fault(other).has_value(); });
  return faulty == smaller.end() ? program : shrink(*faulty);
}

TEST(RandomPrograms, AgreeWithTheOracleEagerAndCompiled) {
  const std::uint64_t first = setting("WARMFUSE_TEST_SEED", 0);
  const std::uint64_t count = setting("WARMFUSE_TEST_PROGRAMS", 20);
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    SCOPED_TRACE(fmt::format("WARMFUSE_TEST_SEED={}", seed));
    const RandomProgram program = generate_program(seed);
    const std::optional<std::string> fault = find_fault(program);
    if (!fault) continue;
    const RandomProgram small = shrink(program);
    ADD_FAILURE() << find_fault(small).value_or(*fault) << '\n' << small.to_string();
  }
}

}  // namespace
}  // namespace warmfuse::test
