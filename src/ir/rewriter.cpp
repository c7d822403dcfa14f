#include "ir/rewriter.h"

#include <utility>

namespace warmfuse::ir {

namespace {

/// The emptied nodes of one pass hold the result of the next: faulting in fresh pages costs more than most passes.
thread_local std::vector<Node> spare_nodes;

}  // namespace

void Rewriter::trim_memory() {
  constexpr std::size_t worth_keeping = 1 << 15;
  if (spare_nodes.capacity() > worth_keeping) spare_nodes = std::vector<Node>();
}

Program Rewriter::finish() {
  taken_.nodes.clear();
  spare_nodes = std::move(taken_.nodes);
  return std::move(builder_.program);
}

void Rewriter::visit(Rule rule) {
  builder_.program.nodes = std::exchange(spare_nodes, {});
  if (builder_.program.nodes.capacity() < old_.nodes.size()) builder_.program.nodes.reserve(old_.nodes.size() * 3 / 2);
  Node copy;
  for (Id id = 0; id < old_.size(); ++id) {
    Node& node = &old_ == &taken_ ? taken_.nodes[id] : copy = old_[id];
    for (Id& input : node.inputs) input = map_[input];
    builder_.origin = node.origin;
    map_[id] = rule(id, std::move(node)).id;
  }
  for (const Id output : old_.outputs) builder_.program.outputs.push_back(map_[output]);
  for (const auto& [target, value] : old_.updates) builder_.program.updates.push_back({map_[target], map_[value]});
}

}  // namespace warmfuse::ir
