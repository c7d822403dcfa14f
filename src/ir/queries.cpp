#include "ir/queries.h"

#include <algorithm>

namespace warmfuse::ir {

bool contains(const Program& program, Op op) {
  return std::ranges::find(program.nodes, op, &Node::op) != program.nodes.end();
}

std::vector<Id> result_nodes(const Program& program) {
  std::vector<Id> results = program.outputs;
  for (const Update& update : program.updates) results.push_back(update.value);
  return results;
}

PerNode<int> count_uses(const Program& program) {
  PerNode<int> uses(program.size());
  for (const Node& node : program.nodes) {
    for (const Id input : node.inputs) ++uses[input];
  }
  for (const Id result : result_nodes(program)) ++uses[result];
  return uses;
}

PerNode<bool> ancestors_back_to(const Program& program, std::span<const Id> roots, FunctionRef<bool(Id)> stops) {
  PerNode<bool> found(program.size());
  for (const Id root : roots) found[root] = true;
  for (Id id = program.size() - 1; id >= 0; --id) {
    if (!found[id] || stops(id)) continue;
    for (const Id input : program[id].inputs) found[input] = true;
  }
  return found;
}

}  // namespace warmfuse::ir
