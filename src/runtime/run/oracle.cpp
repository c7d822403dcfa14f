#include "runtime/run/oracle.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "passes/passes.h"

namespace warmfuse::runtime {
namespace {

using ir::Id;
using Values = ir::PerNode<ir::Elements>;

thread_local int oracle_scopes = 0;

void write(const ir::Elements& elements, DType dtype, std::byte* to) {
  const auto size = static_cast<std::size_t>(size_of(dtype));
  for (std::size_t i = 0; i < elements.size(); ++i) std::memcpy(to + i * size, &elements[i], size);
}

}  // namespace

std::vector<Id> all_nodes(const ir::Program& program) {
  std::vector<Id> all(program.nodes.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Values values_by_oracle(const ir::Program& live, std::span<const exec::Address> inputs, std::span<const Bits> scalars) {
  std::vector<const void*> pointers;
  pointers.reserve(inputs.size());
  for (const exec::Address input : inputs) pointers.push_back(exec::pointer_to<const void>(input));
  // The oracle knows only primitives. Asking for every node tells where each is in the composition.
  const ir::Program composed = passes::expand_regions({.nodes = live.nodes, .outputs = all_nodes(live), .updates = {}});
  const Values computed = ir::evaluate(composed, pointers, scalars);
  Values values;
  for (const Id id : composed.outputs) values.push_back(computed[id]);
  return values;
}

OracleScope::OracleScope() { ++oracle_scopes; }
OracleScope::~OracleScope() { --oracle_scopes; }
bool OracleScope::active() { return oracle_scopes > 0; }

std::vector<Array> run_on_oracle(const ir::Program& program, std::span<const exec::Address> inputs,
                                 std::span<const Bits> scalars) {
  const ir::Program live = passes::eliminate_dead_code(program);
  const Values values = values_by_oracle(live, inputs, scalars);
  std::vector<Array> outputs;
  for (const Id output : live.outputs) {
    const ir::Node& node = live[output];
    write(values[output], node.dtype, outputs.emplace_back(Array::allocate(node.dtype, node.shape)).data());
  }
  const std::vector<Id> input_ids = inputs_of(live);
  for (const auto& [target, value] : live.updates) {
    const exec::Address address = inputs[std::ranges::lower_bound(input_ids, target) - input_ids.begin()];
    write(values[value], live[value].dtype, exec::pointer_to<std::byte>(address));
  }
  return outputs;
}

}  // namespace warmfuse::runtime
