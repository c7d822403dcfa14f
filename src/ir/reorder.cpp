#include "ir/reorder.h"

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

void restore_order(Program& program, Id old_size, std::vector<Id>& watched) {
  // A node goes behind the last old node that it needs. Among those that go there, a search from the readers decides.
  PerNode<Id> behind(program.size());
  PerNode<std::int64_t> places(program.size(), -1);
  const auto is_open = [&](Id id) { return places[id] < 0; };
  std::int64_t visited = 0;
  for (Id root = 0; root < program.size(); ++root) {
    for (std::vector<Id> stack{(root + old_size) % program.size()}; !stack.empty();) {
      const Id id = stack.back();
      const IdList& inputs = program[id].inputs;
      if (std::ranges::any_of(inputs, is_open)) {
        std::ranges::copy_if(inputs, std::back_inserter(stack), is_open);
        continue;
      }
      stack.pop_back();
      if (!is_open(id)) continue;
      behind[id] = id < old_size ? id : 0;
      for (const Id input : inputs) behind[id] = std::max(behind[id], behind[input]);
      places[id] = std::int64_t{behind[id]} * program.size() + visited++;
    }
  }
  const std::size_t outputs = program.outputs.size();
  program.outputs.insert(program.outputs.end(), watched.begin(), watched.end());
  program = reorder(std::move(program), places);
  std::ranges::copy(std::span(program.outputs).subspan(outputs), watched.begin());
  program.outputs.resize(outputs);
}

void redirect(Program& program, Id old_size, const PerNode<Id>& stand_ins) {
  const auto replace = [&](Id& id) {
    if (id < old_size && stand_ins[id] != no_id) id = stand_ins[id];
  };
  for (Node& node : std::span(program.nodes).first(old_size)) std::ranges::for_each(node.inputs, replace);
  std::ranges::for_each(program.outputs, replace);
  for (Update& update : program.updates) replace(update.value);
}

}  // namespace warmfuse::ir
