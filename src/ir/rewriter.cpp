#include "ir/rewriter.h"

namespace warmfuse::ir {

void Rewriter::visit(Rule rule) {
  builder_.program.nodes.reserve(old_.nodes.size());
  for (Id id = 0; id < old_.size(); ++id) {
    Node node = old_[id];
    for (Id& input : node.inputs) input = map_[input];
    builder_.origin = node.origin;
    map_[id] = rule(id, std::move(node)).id;
  }
  for (const Id output : old_.outputs) builder_.program.outputs.push_back(map_[output]);
  for (const auto& [target, value] : old_.updates) builder_.program.updates.push_back({map_[target], map_[value]});
}

}  // namespace warmfuse::ir
