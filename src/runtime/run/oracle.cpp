#include "runtime/run/oracle.h"

#include <numeric>

#include "passes/passes.h"

namespace warmfuse::runtime {

using ir::Id;

std::vector<Id> all_nodes(const ir::Program& program) {
  std::vector<Id> all(program.nodes.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

ir::PerNode<ir::Elements> values_by_oracle(const ir::Program& live, std::span<const exec::Address> inputs,
                                           std::span<const Bits> scalars) {
  std::vector<const void*> pointers;
  pointers.reserve(inputs.size());
  for (const exec::Address input : inputs) pointers.push_back(exec::pointer_to<const void>(input));
  // The oracle knows only primitives. Asking for every node tells where each is in the composition.
  const ir::Program composed = passes::expand_regions({.nodes = live.nodes, .outputs = all_nodes(live), .updates = {}});
  const auto computed = ir::evaluate(composed, pointers, scalars);
  ir::PerNode<ir::Elements> values;
  for (const Id id : composed.outputs) values.push_back(computed[id]);
  return values;
}

}  // namespace warmfuse::runtime
