// Random programs, eager and compiled, against the oracle. WARMFUSE_TEST_PROGRAMS sets how many run,
// WARMFUSE_TEST_SEED the seed of the first, and WARMFUSE_TEST_ELEMENTS the size of their largest results.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <exception>
#include <optional>
#include <ranges>
#include <string>

#include "random/dynamic_layers.h"
#include "random/program.h"
#include "support/error.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using Call = std::function<Tensors(const Tensors& inputs)>;

/// The results of one step on fresh inputs, and then the inputs as it left them.
Tensors run(const RandomProgram& program, bool precise, const Call& step) {
  const Tensors inputs = program.make_inputs(precise);
  manual_seed(program.seed);
  Tensors results = step(inputs);
  results.insert(results.end(), inputs.begin(), inputs.end());
  return results;
}

/// How a result differs from the oracle's, if it does.
using Difference = std::optional<std::string>;

bool are_reals_of_one_type(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() && is_floating(a.dtype()) && a.dtype() == b.dtype() && a.shape() == b.shape();
}

/// Each element has the oracle's bits, or with `rounds` its first digits. One NaN is as good as another.
Difference exact_difference(const Tensor& actual, const Tensor& expected, bool rounds) {
  const std::vector<double> got = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  const double share = is_half(expected.dtype()) ? 1e-2 : expected.dtype() == DType::Float32 ? 1e-5 : 1e-12;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (std::isnan(wanted[i]) ? std::isnan(got[i])
                              : std::bit_cast<std::uint64_t>(got[i]) == std::bit_cast<std::uint64_t>(wanted[i]))
      continue;
    if (rounds && std::isfinite(wanted[i]) && std::abs(got[i] - wanted[i]) <= share * (1 + std::abs(wanted[i])))
      continue;
    return fmt::format("element {} of {} is {}, expected {}", i, expected.shape(), got[i], wanted[i]);
  }
  return std::nullopt;
}

/// The oracle runs on the CPU.
Tensors ask_oracle(const RandomProgram& program, bool precise) {
  const DeviceScope on_cpu(Device::cpu());
  const Call whole = [&](const Tensors& inputs) { return program.finish(inputs, program.forward(inputs)); };
  return by_oracle(run, program, precise, whole);
}

/// What rounding costs each result of a program, as the oracle's errors against float64 show it.
///
/// One run is one sample of that cost. Where many elements are equal they round alike, so a single rounding that
/// happens to be exact can hide all of a cancellation. Inputs that differ in their last bits have the same
/// cancellation and other roundings, and give further samples.
class RoundingCost {
 public:
  explicit RoundingCost(const RandomProgram& program) : program_(program) {}

  double operator[](std::size_t result) const { return samples_ > 0 ? largest_.at(result) : 0; }

  /// Takes a sample, at first on the program's own inputs. False once there are enough.
  bool sample() {
    // A rounding is exact in about one sample of two.
    constexpr int enough = 16;
    if (samples_ == enough) return false;
    const DeviceScope on_cpu(Device::cpu());
    // A nested program adds in another order than its plain form, in which two terms may cancel exactly.
    RandomProgram nudged = samples_ % 2 == 0 ? program_.flattened() : program_;
    for (RandomProgram::Value& value : nudged.values) {
      if (!value.apply && is_floating(value.result.dtype()))
        value.result = by_oracle(to, by_oracle(mul, value.result, 1 + samples_ * 0x1p-22), DType::Float32);
    }
    ++samples_;
    const Tensors rounded = ask_oracle(nudged, false);
    const Tensors precise = ask_oracle(nudged, true);
    // Nothing is more precise than float64, so such a program is sampled in float32, which has 29 bits fewer.
    const double share = program_.dtype == DType::Float64 ? 0x1p-29 : 1;
    largest_.resize(rounded.size());
    for (std::size_t i = 0; i < rounded.size(); ++i) {
      if (!rounded[i].defined()) continue;
      const std::vector<double> got = rounded[i].to_vector<double>();
      const std::vector<double> exact = precise[i].to_vector<double>();
      for (std::size_t j = 0; j < got.size(); ++j)
        largest_[i] = std::max(largest_[i], share * std::abs(got[j] - exact[j]));
    }
    return true;
  }

 private:
  const RandomProgram& program_;
  int samples_ = 0;
  std::vector<double> largest_;
};

/// A tensor may be off by a share of its largest magnitude (or of 1, as it may be a difference of larger values), plus
/// a multiple of what `rounding` costs the oracle itself.
Difference smooth_difference(const Tensor& actual, const Tensor& expected, double rounding) {
  const std::vector<double> got = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  double largest = 1;
  for (const double value : wanted) largest = std::max(largest, std::abs(value));
  const double allowed = ((expected.dtype() == DType::Float64 ? 1e-9 : 1e-4) * largest) + (30 * rounding);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (std::abs(got[i] - wanted[i]) <= allowed) continue;
    return fmt::format("element {} of {} is {}, expected {} within {:.2}", i, expected.shape(), got[i], wanted[i],
                       allowed);
  }
  return std::nullopt;
}

/// The second call of `step` under Capture::Once.
Tensors replay(const RandomProgram& program, const Call& step, const Tensors& inputs) {
  const Tensors fresh = program.make_inputs();
  // A replayed function may not update its arguments, so an updating step refers to its inputs, as to a module's.
  const auto once = jit([&](const Tensors& arguments) { return step(program.updates ? inputs : arguments); },
                        {.capture = Capture::Once});
  once(fresh);
  std::vector<RandomProgram::Id> ids = program.live_values();
  std::erase_if(ids, [&](RandomProgram::Id id) { return static_cast<bool>(program.values[id].apply); });
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto guard = no_grad();
    if (program.updates && program.values[ids[i]].is_parameter) inputs[i].copy_(fresh[i]);
  }
  manual_seed(program.seed);
  return once(program.updates ? fresh : inputs);
}

/// Runs the program in every way, and describes the first that goes wrong.
std::optional<std::string> find_fault(const RandomProgram& program) {
  const Call forward = [&](const Tensors& inputs) { return program.forward(inputs); };
  const Call whole = [&](const Tensors& inputs) { return program.finish(inputs, forward(inputs)); };
  std::vector<std::pair<const char*, Call>> ways = {
      {"eager", whole},
      {"compiled", jit(whole)},
  };
  if (program.order > 0) {
    ways.emplace_back("with only the forward compiled",
                      [&](const Tensors& inputs) { return program.finish(inputs, jit(forward)(inputs)); });
  }
  if (program.nesting != RandomProgram::Nesting::None)
    ways.emplace_back("nested, by the oracle", [&](const Tensors& inputs) { return by_oracle(whole, inputs); });
  if (!program.any(&RandomProgram::Value::reads)) {
    ways.emplace_back("replayed", [&](const Tensors& inputs) { return replay(program, whole, inputs); });
  }

  const char* current = "by the oracle";
  try {
    const Tensors expected = ask_oracle(program.flattened(), false);
    RoundingCost rounding(program);
    const auto difference = [&](const Tensor& actual, std::size_t i) {
      if (!are_reals_of_one_type(actual, expected[i])) {
        const auto same = all_close(actual, expected[i], 0);
        return same ? Difference() : same.message();
      }
      if (program.exact) {
        return exact_difference(actual, expected[i],
                                i < program.outputs.size() && program.values[program.outputs[i]].rounds);
      }
      Difference found = smooth_difference(actual, expected[i], rounding[i]);
      while (found && rounding.sample()) found = smooth_difference(actual, expected[i], rounding[i]);
      return found;
    };
    for (const auto& [name, step] : ways) {
      current = name;
      const Tensors actual = run(program, false, step);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        if (const auto fault = difference(actual.at(i), i)) {
          return fmt::format("{}: result {}: {}", name, i, *fault);
        }
      }
    }
  } catch (const std::exception& error) {
    return fmt::format("{}: {}", current, error.what());
  }
  return std::nullopt;
}

/// Drops what it can of a faulty program: the update, orders of derivative, outputs, which move to their operands,
/// and ops, which become inputs.
RandomProgram shrink(const RandomProgram& program) {
  std::vector<RandomProgram> smaller;
  if (program.updates) smaller.emplace_back(program).updates = false;
  if (program.order > 0) --smaller.emplace_back(program).order;
  for (const RandomProgram::Id output : program.outputs) {
    if (program.outputs.size() > 1) std::erase(smaller.emplace_back(program).outputs, output);
    for (const RandomProgram::Id operand : program.values[output].operands) {
      if (!program.values[operand].apply || std::ranges::count(program.outputs, operand) > 0) continue;
      std::ranges::replace(smaller.emplace_back(program).outputs, output, operand);
    }
  }
  for (const RandomProgram::Id id : program.live_values() | std::views::reverse) {
    if (!program.values[id].apply) continue;
    smaller.emplace_back(program).values[id] = {
        .text = "input", .result = program.values[id].result, .is_parameter = program.order > 0};
  }
  const auto faulty =
      std::ranges::find_if(smaller, [](const RandomProgram& other) { return find_fault(other).has_value(); });
  return faulty == smaller.end() ? program : shrink(*faulty);
}

void expect_no_fault(const RandomProgram& program) {
  SCOPED_TRACE(fmt::format("WARMFUSE_TEST_SEED={}", program.seed));
  const std::optional<std::string> fault = find_fault(program);
  if (!fault) return;
  const RandomProgram small = shrink(program);
  ADD_FAILURE() << find_fault(small).value_or(*fault) << '\n' << small.to_string();
}

TEST(RandomPrograms, AgreeWithTheOracleEagerAndCompiled) {
  const std::uint64_t first = number_from("WARMFUSE_TEST_SEED", 0);
  const std::uint64_t count = number_from("WARMFUSE_TEST_PROGRAMS", 120);
  const auto most_elements = static_cast<std::int64_t>(number_from("WARMFUSE_TEST_ELEMENTS", 100000));
  for (std::uint64_t seed = first; seed < first + count; ++seed) expect_no_fault(generate_program(seed, most_elements));
}

TEST(RandomPrograms, ACancellationThatTheOracleHappensToGetRightShowsInFurtherSamples) {
  const auto cancels = [](const Tensors& v) { return (v[0] + 0x1p20) - 0x1p20; };
  const RandomProgram program{.values = {{.text = "input", .result = full({1}, 1024.0)},
                                         {.text = "cancels", .result = zeros({1}), .apply = cancels, .operands = {0}}},
                              .outputs = {1}};
  RoundingCost rounding(program);
  ASSERT_TRUE(rounding.sample());
  EXPECT_EQ(rounding[0], 0);
  ASSERT_TRUE(rounding.sample());
  EXPECT_EQ(rounding[0], 0x1p-12);
}

TEST(RandomPrograms, APlantedFaultIsFoundAndShrunkToItsOp) {
  for (const std::uint64_t seed : {10, 11}) {
    RandomProgram program = generate_program(seed);
    const RandomProgram::Id operand = program.outputs.back();
    const auto faulty = [](const Tensors& v) {
      return full_like(v[0], OracleScope::active() ? 1 : 1.001, DType::Float32);
    };
    program.outputs.push_back(program.values.size());
    program.values.push_back({.text = "faulty", .result = zeros({}), .apply = faulty, .operands = {operand}});
    ASSERT_GT(program.live_values().size(), 4);
    ASSERT_TRUE(find_fault(program));
    EXPECT_EQ(shrink(program).live_values(), (std::vector{operand, program.outputs.back()}));
  }
}

}  // namespace
}  // namespace warmfuse::test
