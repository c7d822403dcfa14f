#include "runtime/run/check.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "ir/collective.h"
#include "ir/layout.h"
#include "passes/passes.h"
#include "runtime/run/oracle.h"
#include "support/error.h"
#include "support/log.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;
using ir::Op;
using Values = ir::PerNode<ir::Elements>;

double real(Bits bits, DType dtype) { return decode(bits, dtype).real(); }

/// The first node with a NaN that neither an operand nor the caller put there.
std::optional<Id> first_nan(const ir::Program& program, const Values& values) {
  ir::PerNode<bool> has_nan(program.size());
  for (Id id = 0; id < program.size(); ++id) {
    const ir::Node& node = program[id];
    has_nan[id] = std::ranges::any_of(values[id], [&](Bits bits) { return std::isnan(real(bits, node.dtype)); });
    if (has_nan[id] && !node.inputs.empty() &&
        std::ranges::none_of(node.inputs, [&](Id input) { return has_nan[input]; }))
      return id;
  }
  return std::nullopt;
}

/// How a dense result departs from the oracle's by more than rounding explains; empty if it does not.
std::string difference(const ir::Elements& expected, const std::byte* actual, DType dtype, double tolerance) {
  double scale = 0;
  for (const Bits bits : expected) {
    if (std::isfinite(real(bits, dtype))) scale = std::max(scale, std::abs(real(bits, dtype)));
  }
  for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
    const Scalar want = decode(expected[i], dtype);
    const Scalar got = load_element(actual + i * size_of(dtype), dtype);
    const bool agree = !is_floating(dtype)
                           ? got.integer() == want.integer()
                           : got.real() == want.real() || std::abs(got.real() - want.real()) <= tolerance * scale ||
                                 (std::isnan(got.real()) && std::isnan(want.real()));
    if (!agree) return fmt::format("element {} is {}, and the oracle gives {}", i, got.real(), want.real());
  }
  return {};
}

/// Compiles `program` to return `nodes`, and describes the first of them that differs.
std::string first_difference(const ir::Program& program, const std::vector<Id>& nodes, const Values& expected,
                             const Compiled& compiled, std::span<const Array> inputs, std::span<const Bits> scalars) {
  ir::Program probe{.nodes = program.nodes, .outputs = {}, .updates = {}};
  for (const Id id : nodes) {
    probe.outputs.push_back(probe.size());
    probe.nodes.push_back({.op = Op::Copy,
                           .dtype = program[id].dtype,
                           .shape = program[id].shape,
                           .inputs = {id},
                           .origin = program[id].origin});
  }
  const exec::Core core(probe, compiled.disabled, compiled.device);
  std::vector<exec::Address> frame(exec::first_input_slot);
  for (const Array& input : inputs) frame.push_back(exec::address_of(input.data()));
  std::vector<Array> results;
  for (const std::int64_t bytes : core.result_bytes()) {
    frame.push_back(
        exec::address_of(results.emplace_back(Array::allocate(DType::UInt8, {bytes}, compiled.device)).data()));
  }
  core.run(frame, scalars);
  for (Array& result : results) result = result.on(Device::cpu());

  const bool coarse = passes::precision_of(compiled.disabled) != Float32MatmulPrecision::Highest ||
                      std::ranges::any_of(program.nodes, [](const ir::Node& node) { return is_half(node.dtype); });
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const std::string text = difference(expected[nodes[i]], results[core.outputs()[i].index].data(),
                                        program[nodes[i]].dtype, coarse ? 5e-2 : 1e-3);
    if (!text.empty()) return fmt::format("{}: {}", to_string(program, nodes[i]), text);
  }
  return {};
}

}  // namespace

void check_against_oracle(const Compiled& compiled, std::string_view name, std::span<const Array> inputs,
                          std::span<const Bits> scalars) {
  // The oracle has no other ranks, and knows nothing of what the passes leave in a pipeline's jobs.
  if (has_exchange(compiled.program()) || compiled.program().optimised) return;
  const ir::Program live = passes::eliminate_dead_code(compiled.program());
  std::vector<Array> on_host;
  std::vector<exec::Address> addresses;
  addresses.reserve(inputs.size());
  for (const Array& input : inputs)
    addresses.push_back(exec::address_of(on_host.emplace_back(input.on(Device::cpu())).data()));
  const Values expected = values_by_oracle(live, addresses, scalars);
  if (const std::optional<Id> nan = first_nan(live, expected)) {
    warn(fmt::format("{}: check: the first NaN comes from {}", name, to_string(live, *nan)));
  }

  std::vector<Id> results = live.outputs;
  for (const ir::Update& update : live.updates) results.push_back(update.value);
  const std::string in_results = first_difference(live, results, expected, compiled, inputs, scalars);
  if (in_results.empty()) return;
  // Asking for every value changes what fuses, and so may hide the fault.
  std::vector<Id> values = all_nodes(live);
  std::erase_if(values, [&](Id id) { return live[id].op == Op::Scan; });
  const std::string in_all = first_difference(live, values, expected, compiled, inputs, scalars);
  warn(fmt::format("{}: check: the first op that differs is {}", name, in_all.empty() ? in_results : in_all));
}

}  // namespace warmfuse::runtime
