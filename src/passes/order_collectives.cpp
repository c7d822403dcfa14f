#include <map>
#include <utility>

#include "passes/passes.h"

namespace warmfuse::passes {

using namespace ir;

Program order_collectives(Program program) {
  constexpr std::int64_t not_early = -1;
  std::map<std::int64_t, Id> latest;  // The early exchanges of each group have an order of their own.
  for (Id id = 0; id < program.size(); ++id) {
    Node& node = program.nodes[static_cast<std::size_t>(id)];
    if (!is_exchange(node.op)) continue;
    const auto ranks = node.attrs.as<attr::Ranks>();
    const auto [before, is_first] = latest.try_emplace(ranks.early ? ranks.group : not_early, id);
    if (!is_first) node.inputs.push_back(std::exchange(before->second, id));
  }
  return program;
}

}  // namespace warmfuse::passes
