#include "ir/gradient_path.h"

#include <algorithm>
#include <queue>
#include <unordered_map>
#include <utility>

#include "ir/scan.h"

namespace warmfuse::ir {

GradientPath::GradientPath(const Program& program, std::span<const Id> roots, Id first) {
  // The nodes are visited from the last to the first. The next is mostly an operand of the last, and skips the queue.
  std::priority_queue<Id> waiting;
  Id next = no_id;
  const auto reach = [&](Id id) {
    if (id < first || id == next || !program[id].tracked) return;
    if (id > next) std::swap(id, next);
    if (id != no_id) waiting.push(id);
  };
  nodes_.reserve(256);
  std::ranges::for_each(roots, reach);
  std::unordered_map<Id, std::vector<Taken>> seeded;
  while (next != no_id || !waiting.empty()) {
    if (!waiting.empty() && waiting.top() > next) {
      const Id later = waiting.top();
      waiting.pop();
      if (next != no_id) waiting.push(next);
      next = later;
    }
    const Id id = std::exchange(next, no_id);
    if (!nodes_.empty() && nodes_.back() == id) continue;
    nodes_.push_back(id);
    const Node& node = program[id];
    if (has(node.op, OfScan)) seeded[node.inputs[0]].push_back(Taken::by(node));
    const std::vector<bool> passes = node.body ? inputs_reached(*node.body, seeded[id]) : std::vector<bool>();
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (!node.body || passes[i]) reach(node.inputs[i]);
    }
  }
  std::ranges::reverse(nodes_);
}

std::optional<std::size_t> GradientPath::find(Id id, std::size_t from, std::size_t to) const {
  const Id* const end = nodes_.data() + to;
  const Id* const found = std::lower_bound(nodes_.data() + from, end, id);
  return found != end && *found == id ? std::optional<std::size_t>(found - nodes_.data()) : std::nullopt;
}

std::optional<std::size_t> GradientPath::find_operand(Id operand, std::size_t reader) const {
  if (reader > 0 && nodes_[reader - 1] == operand) return reader - 1;
  return find(operand, reader - std::min<std::size_t>(reader, nodes_[reader] - operand), reader);
}

std::vector<GradientPath::Flow> GradientPath::flows(const Program& program, std::span<const Id> wanted) const {
  std::vector<Flow> all(nodes_.size());
  for (const Id id : wanted) {
    if (const std::optional<std::size_t> at = find(id)) all[*at].is_wanted = true;
  }
  // A scan counts as the loop that it stands for: each result leads only where its own node of the body does.
  std::unordered_map<Id, PerNode<bool>> in_bodies;
  for (std::size_t i = 0; i < nodes_.size(); ++i) {
    const Node& node = program[nodes_[i]];
    const auto leads = [&](Id input) {
      const std::optional<std::size_t> at = program[input].tracked ? find_operand(input, i) : std::nullopt;
      return at && (all[*at].is_wanted || all[*at].passes_on);
    };
    all[i].passes_on = std::ranges::any_of(node.inputs, leads);
    if (!all[i].passes_on) continue;
    if (node.body) {
      std::vector<bool> marked(node.inputs.size());
      std::transform(node.inputs.begin(), node.inputs.end(), marked.begin(), leads);
      const PerNode<bool>& inner = in_bodies[nodes_[i]] = leading_to_inputs(*node.body, marked);
      all[i].uses_saved = std::ranges::any_of(node.body->program.nodes, [&](const Node& each) {
        return each.tracked && !has(each.op, Linear) &&
               std::ranges::any_of(each.inputs, [&](Id id) { return inner[id]; });
      });
    } else if (has(node.op, OfScan) && in_bodies.contains(node.inputs[0])) {
      const Id number = number_of(node);
      const Id own = node.op == Op::ScanCarry ? program[node.inputs[0]].body->program.outputs[number] : number;
      all[i].passes_on = in_bodies.at(node.inputs[0])[own];
    } else {
      all[i].uses_saved = !has(node.op, Linear);
    }
  }
  return all;
}

void GradientPath::narrow_to(const Program& program, std::span<const Id> wanted) {
  const std::vector<Flow> all = flows(program, wanted);
  std::size_t kept = 0;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].is_wanted || all[i].passes_on) nodes_[kept++] = nodes_[i];
  }
  nodes_.resize(kept);
}

std::vector<Id> GradientPath::used_up(const Program& program, std::span<const Id> wanted) const {
  const std::vector<Flow> all = flows(program, wanted);
  std::vector<Id> used;
  used.reserve(all.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].uses_saved) used.push_back(nodes_[i]);
  }
  return used;
}

PerNode<bool> behind(const Program& program, PerNode<bool> marked) {
  for (Id id = 0; id < program.size(); ++id) {
    const Node& node = program[id];
    marked[id] =
        node.tracked && (marked[id] || std::ranges::any_of(node.inputs, [&](Id input) { return marked[input]; }));
  }
  return marked;
}

PerNode<bool> behind(const Program& program, std::span<const Id> marked) {
  PerNode<bool> marks(program.size());
  for (const Id id : marked) marks[id] = true;
  return behind(program, std::move(marks));
}

}  // namespace warmfuse::ir
