#include "ir/postpone.h"

#include <algorithm>
#include <numeric>

namespace warmfuse::ir {

Program postpone(Program program, std::span<const Delay> delays) {
  if (delays.empty()) return program;
  // A node that stays has the place 2 * id, and those that wait for it have the next.
  PerNode<std::int64_t> places(program.size());
  for (const auto& [node, after] : delays) places[node] = std::max(places[node], 2 * std::int64_t{after} + 1);
  for (Id id = 0; id < program.size(); ++id) {
    places[id] = std::max(places[id], 2 * std::int64_t{id});
    for (const Id input : program[id].inputs) places[id] = std::max(places[id], places[input]);
  }
  return reorder(std::move(program), places);
}

Program reorder(Program program, const PerNode<std::int64_t>& places) {
  std::vector<Id> order(program.nodes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](Id id) { return places[id]; });

  PerNode<Id> renamed(program.size(), no_id);
  Program result;
  result.nodes.reserve(order.size());
  for (const Id id : order) {
    renamed[id] = result.size();
    Node& node = result.nodes.emplace_back(std::move(program.nodes[static_cast<std::size_t>(id)]));
    for (Id& input : node.inputs) input = renamed[input];
  }
  for (const Id output : program.outputs) result.outputs.push_back(renamed[output]);
  for (const auto& [target, value] : program.updates) result.updates.push_back({renamed[target], renamed[value]});
  return result;
}

}  // namespace warmfuse::ir
