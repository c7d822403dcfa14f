#include "ir/gradient_path.h"

#include <algorithm>
#include <array>
#include <bit>
#include <queue>
#include <unordered_map>
#include <utility>

#include "ir/scan.h"

namespace warmfuse::ir {

namespace {

/// A set of ids that are taken out from the last to the first, while earlier ones are added. Most operands are near
/// their readers, so those in the latest block of 64 are bits, and only the others wait in a heap.
class Descent {
 public:
  void add(Id id) {
    if (id / block_size == block_) {
      bits_ |= std::uint64_t{1} << id % block_size;
    } else if (std::exchange(queued_[id % block_size], id + 1) != id + 1) {
      earlier_.push(id);
    }
  }

  /// `no_id` if it is empty.
  Id take() {
    if (bits_ == 0) {
      if (earlier_.empty()) return no_id;
      for (block_ = earlier_.top() / block_size; !earlier_.empty() && earlier_.top() / block_size == block_;
           earlier_.pop())
        add(earlier_.top());
    }
    const int bit = block_size - 1 - std::countl_zero(bits_);
    bits_ ^= std::uint64_t{1} << bit;
    return block_ * block_size + bit;
  }

 private:
  static constexpr int block_size = 64;
  Id block_ = -1;
  std::uint64_t bits_ = 0;
  std::priority_queue<Id> earlier_;
  /// Some that are in the heap, counted from 1. Each use of a weight would put it there again.
  std::array<Id, block_size> queued_{};
};

}  // namespace

GradientPath::GradientPath(const Program& program, std::span<const Id> roots, Id first) {
  Descent waiting;
  const auto reach = [&](Id id) {
    if (id >= first) waiting.add(id);
  };
  nodes_.reserve(256);
  std::ranges::for_each(roots, reach);
  std::unordered_map<Id, std::vector<Taken>> seeded;
  for (Id id = waiting.take(); id != no_id; id = waiting.take()) {
    if (!program[id].tracked) continue;
    nodes_.push_back(id);
    const Node& node = program[id];
    if (has(node.op, OfScan)) seeded[node.inputs[0]].push_back(Taken::by(node));
    if (!node.body) {
      std::ranges::for_each(node.inputs, reach);
      continue;
    }
    const std::vector<bool> passes = inputs_reached(*node.body, seeded[id]);
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (passes[i]) reach(node.inputs[i]);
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
  const std::size_t earliest = reader - std::min<std::size_t>(reader, nodes_[reader] - operand);
  // It is there if all nodes between the two are on the path.
  return nodes_[earliest] == operand ? earliest : find(operand, earliest, reader);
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
