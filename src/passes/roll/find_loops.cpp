#include <algorithm>
#include <numeric>

#include "passes/roll/loops.h"

namespace warmfuse::passes::roll {
namespace {

using namespace ir;

// Each turn that a value waits for its reader takes a carry.
constexpr int max_lag = 4;

/// Cuts one repeat into loops.
class LoopFinder {
 public:
  LoopFinder(const Program& program, const Sequence& sequence, Repeat repeat)
      : program_(program), sequence_(sequence), repeat_(repeat), period_(repeat.period) {}

  /// There are several if the values flow otherwise in some turns, as where a sequence starts afresh.
  std::vector<Loop> run() const {
    std::vector<Loop> loops;
    for (int end = last_cut(); end - repeat_.first >= min_turns * period_;) {
      Loop loop = loop_up_to(end);
      end -= std::max(loop.turns, 1) * period_;
      if (loop.turns >= min_turns) loops.push_back(std::move(loop));
    }
    std::ranges::reverse(loops);
    return loops;
  }

 private:
  const Node& step(int position) const { return program_[sequence_.steps[position]]; }
  int position_of(Id id) const { return sequence_.facts[id].position; }

  /// Of the steps at `position` and one turn before, for turns that start at `start`.
  Link link_of(int position, std::size_t operand, int start) const {
    const Id now = step(position).inputs[operand];
    const Id before = step(position - period_).inputs[operand];
    if (now == before || is_literal(program_[now])) return {};
    const int offset = position_of(now) - start + max_lag * period_;
    if (position_of(before) < 0 || position_of(now) - position_of(before) != period_ || offset < 0)
      return {.kind = Link::Kind::Outer};
    return {.kind = Link::Kind::Near, .slot = offset % period_, .lag = max_lag - offset / period_};
  }

  /// Where the last turn should end. What crosses from one turn to the next is written to memory, so the best place is
  /// where that is least, and would be written anyway.
  int last_cut() const {
    const int start = std::midpoint(repeat_.first, repeat_.end);
    std::vector<int> farthest(period_);
    std::vector<bool> is_stored(period_);
    for (int position = start; position < start + period_; ++position) {
      const Node& node = step(position);
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        const auto [kind, slot, lag] = link_of(position, i, start);
        if (kind != Link::Kind::Near) continue;
        farthest[slot] = std::max(farthest[slot], position - start - slot + lag * period_);
        if (node.op == Op::Matmul || node.op == Op::Concat) is_stored[slot] = true;
      }
    }
    std::vector<std::int64_t> changes(2 * period_ + 1);
    for (int slot = 0; slot < period_; ++slot) {
      const Node& node = step(start + slot);
      const std::int64_t cost = node.shape.numel() * (kind(node.op) == OpKind::View ? 4 : is_stored[slot] ? 1 : 2);
      changes[slot + 1] += cost;
      changes[slot + 1 + farthest[slot] % period_] -= cost;
    }
    std::partial_sum(changes.begin(), changes.end(), changes.begin());
    const auto cost_before = [&](int position) {
      return changes[(position - start) % period_] + changes[(position - start) % period_ + period_];
    };
    int best = repeat_.end;
    for (int end = repeat_.end - 1; end > repeat_.end - period_; --end) {
      if (cost_before(end) < cost_before(best)) best = end;
    }
    return best;
  }

  /// As many turns as are linked like the last.
  Loop loop_up_to(int end) const {
    Loop loop{.first = end, .steps = sequence_.steps, .turns = 0, .slots = std::vector<Slot>(period_), .refusal = {}};
    const int last = end - period_;
    for (int slot = 0; slot < period_; ++slot) {
      for (std::size_t i = 0; i < step(last + slot).inputs.size(); ++i)
        loop.slots[slot].links.push_back(link_of(last + slot, i, last));
    }
    int latest_outside = -1;
    const auto follows_links = [&](int start, int slot) {
      for (std::size_t i = 0; i < loop.slots[slot].links.size(); ++i) {
        const Link& link = loop.slots[slot].links[i];
        const Id operand = step(start + slot).inputs[i];
        const int position = position_of(operand);
        if (link.kind == Link::Kind::Near) {
          if (position < 0 || position != start - link.lag * period_ + link.slot) return false;
          continue;
        }
        if (link.kind == Link::Kind::Same && !is_literal(program_[operand]) && operand != step(last + slot).inputs[i])
          return false;
        latest_outside = std::max(latest_outside, position);
      }
      return latest_outside < start;
    };
    for (int start = last; start >= repeat_.first; start -= period_) {
      for (int slot = 0; slot < period_; ++slot) {
        if (!follows_links(start, slot)) return loop;
      }
      loop.first = start;
      ++loop.turns;
    }
    return loop;
  }

  const Program& program_;
  const Sequence& sequence_;
  Repeat repeat_;
  int period_;
};

}  // namespace

std::vector<Loop> find_loops(const Program& program, const Sequence& sequence) {
  std::vector<Loop> loops;
  int taken_up_to = 0;
  std::int64_t rolled = 0;
  for (Repeat repeat : repeats_in(sequence.forms)) {
    repeat.first = std::max(repeat.first, taken_up_to);
    if (repeat.end - repeat.first < min_turns * repeat.period) continue;
    // Without a matmul many turns fuse into one kernel, which a scan would undo.
    const auto turn = std::span(sequence.steps).subspan(repeat.first, repeat.period);
    if (std::ranges::none_of(turn, [&](Id id) { return program[id].op == Op::Matmul; })) continue;

    for (Loop& loop : LoopFinder(program, sequence, repeat).run()) {
      place_slots(program, sequence, loop);
      if (loop.refusal.empty()) {
        taken_up_to = loop.end();
        rolled += loop.end() - loop.first;
      }
      loops.push_back(std::move(loop));
    }
  }
  // A program with a scan cannot be put together from pieces.
  for (Loop& loop : loops) {
    if (loop.refusal.empty() && 3 * rolled < std::ssize(sequence.steps))
      loop.refusal = "such loops are less than a third of the program";
  }
  return loops;
}

}  // namespace warmfuse::passes::roll
