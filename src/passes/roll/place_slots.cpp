#include <algorithm>

#include "ir/queries.h"
#include "passes/roll/loops.h"

namespace warmfuse::passes::roll {
namespace {

using namespace ir;

// A turn with a larger value takes longer to run than to compile.
constexpr std::int64_t max_turn_elements = 1 << 16;
// More rows pass through several turns while in cache, which in a scan they cannot.
constexpr std::int64_t max_turn_rows = 64;
// What each turn brings along, such as a layer's own weights or random numbers, is copied into one tensor.
constexpr std::int64_t max_own_weights = 1 << 10;
constexpr std::int64_t max_gathered_elements = 1 << 24;
// The body must have so many ops for each one that stays, or for each value that it hands out.
constexpr int min_gain = 4;

class SlotPlacer {
 public:
  SlotPlacer(const Program& program, const Sequence& sequence, Loop& loop)
      : program_(program), sequence_(sequence), loop_(loop), slots_(loop.slots), period_(loop.period()) {}

  /// Returns the refusal.
  std::string_view run() {
    if (any_slot([&](int slot) { return is_forbidden(slot); }))
      return "it has a backward pass, a checkpoint, a scan, an exchange or an empty tensor";
    choose_places();
    count_readers();
    if (any_slot([&](int slot) { return is(slot, Slot::Place::After) && facts(slot).is_observed; }))
      return "gradients are asked for at values in it";
    if (!keeps_order_of_checks()) return "its indices would be checked in another order";
    if (!has_one_history()) return "its parts lead to different results, which may have backward passes of their own";
    if (is_large()) return "its turns are large";
    return gains_enough() ? "" : "too many of its ops would stay outside the scan";
  }

 private:
  const Node& node(int slot) const { return program_[loop_.at(0, slot)]; }
  const Sequence::Facts& facts(int slot) const { return sequence_.facts[loop_.at(0, slot)]; }
  bool is(int slot, Slot::Place place) const { return slots_[slot].place == place; }

  template <class Test>
  bool any_slot(const Test& test) const {
    for (int slot = 0; slot < period_; ++slot) {
      if (test(slot)) return true;
    }
    return false;
  }
  template <class Test>
  bool any_link(int slot, const Test& test) const {
    return std::ranges::any_of(slots_[slot].links, test);
  }

  bool is_forbidden(int slot) const {
    const Node& own = node(slot);
    const auto is_empty = [&](Id id) { return program_[id].shape.numel() == 0; };
    return own.origin.role != Role::Forward || own.origin.saving != Saving::Auto ||
           own.origin.chunk != node(0).origin.chunk || !is_self_contained(own.op) || own.shape.numel() == 0 ||
           std::ranges::any_of(own.inputs, is_empty);
  }

  /// In a body, a Put would cost its whole buffer.
  bool must_stay(int slot) const {
    const Node& own = node(slot);
    if (own.op == Op::Put || own.op == Op::TableRows || facts(slot).is_observed) return true;
    for (int turn = 1; own.op == Op::Slice && turn < loop_.turns; ++turn) {
      if (program_[loop_.at(turn, slot)].attrs != own.attrs) return true;
    }
    return false;
  }

  /// What must stay takes along all that it reads, or else all that reads it.
  void choose_places() {
    std::vector<bool> recurs(period_);
    for (int slot = 0; slot < period_; ++slot) {
      recurs[slot] = any_link(
          slot, [&](const Link& link) { return link.kind == Link::Kind::Near && (link.lag > 0 || recurs[link.slot]); });
      const bool varies = any_link(slot, [&](const Link& link) {
        return link.kind == Link::Kind::Near ? !is(link.slot, Slot::Place::Once) : link.kind == Link::Kind::Outer;
      });
      if (must_stay(slot)) {
        slots_[slot].place = recurs[slot] ? Slot::Place::After : Slot::Place::Before;
      } else if (!varies && !recurs[slot] && node(slot).op != Op::Check) {
        slots_[slot].place = Slot::Place::Once;
      }
    }
    for (int slot = period_ - 1; slot >= 0; --slot) {
      if (!is(slot, Slot::Place::Before)) continue;
      for (const Link& link : slots_[slot].links) {
        if (link.kind == Link::Kind::Near && is(link.slot, Slot::Place::Inside))
          slots_[link.slot].place = Slot::Place::Before;
      }
    }
    const auto is_late = [&](const Link& link) {
      return link.kind == Link::Kind::Near && is(link.slot, Slot::Place::After);
    };
    for (bool grew = true; grew;) {
      grew = false;
      for (int slot = 0; slot < period_; ++slot) {
        if (!is(slot, Slot::Place::Inside) || !any_link(slot, is_late)) continue;
        slots_[slot].place = Slot::Place::After;
        grew = true;
      }
    }
  }

  void count_readers() {
    std::vector<int> reads(period_);
    for (const Slot& reader : slots_) {
      for (const Link& link : reader.links) {
        if (reader.place != Slot::Place::Inside || link.kind != Link::Kind::Near) continue;
        ++reads[link.slot];
        slots_[link.slot].lags = std::max(slots_[link.slot].lags, link.lag);
      }
    }
    for (int slot = 0; slot < period_; ++slot)
      slots_[slot].is_stacked = is(slot, Slot::Place::Inside) && facts(slot).uses > reads[slot];
  }

  bool keeps_order_of_checks() const {
    const auto checks = [&](Slot::Place place) {
      return any_slot([&](int slot) { return node(slot).op == Op::Check && is(slot, place); }) ? 1 : 0;
    };
    return checks(Slot::Place::Before) + checks(Slot::Place::Inside) + checks(Slot::Place::After) <= 1;
  }

  /// A later backward pass uses a scan up as a whole, for all outputs that come from it.
  bool has_one_history() const {
    Reach first = 0;
    return !any_slot([&](int slot) {
      const Reach reach = is(slot, Slot::Place::Inside) ? facts(slot).reach & sequence_.outputs : 0;
      if (first == 0) first = reach;
      return reach != 0 && reach != first;
    });
  }

  bool has_many_rows(int slot) const {
    if (node(slot).op != Op::Matmul) return false;
    const Link& left = slots_[slot].links[0];
    const bool is_weight =
        left.kind == Link::Kind::Same || (left.kind == Link::Kind::Near && is(left.slot, Slot::Place::Once));
    return !is_weight && node(slot).shape.numel() > max_turn_rows * node(slot).shape.back();
  }

  bool is_large() const {
    std::int64_t own_weights = 0;
    std::int64_t gathered = 0;
    for (int slot = 0; slot < period_; ++slot) {
      if (!is(slot, Slot::Place::Inside)) continue;
      if (node(slot).shape.numel() > max_turn_elements || has_many_rows(slot)) return true;
      for (std::size_t i = 0; i < slots_[slot].links.size(); ++i) {
        const Link& link = slots_[slot].links[i];
        const Node& operand = program_[node(slot).inputs[i]];
        const bool is_own =
            link.kind == Link::Kind::Outer || (link.kind == Link::Kind::Near && is(link.slot, Slot::Place::Before));
        if (!is_own || operand.op == Op::Scalar) continue;
        if (operand.shape.numel() > max_turn_elements) return true;
        if (operand.op != Op::Slice) gathered += operand.shape.numel();
        if (operand.op == Op::Input && operand.tracked) own_weights += operand.shape.numel();
      }
    }
    return own_weights > max_own_weights || gathered * loop_.turns > max_gathered_elements;
  }

  bool gains_enough() const {
    int rolled = 0;
    int left = 0;
    for (int slot = 0; slot < period_; ++slot) {
      const bool stays = is(slot, Slot::Place::Before) || is(slot, Slot::Place::After);
      rolled += stays ? 0 : 1;
      left += (stays && kind(node(slot).op) != OpKind::View) || slots_[slot].is_stacked ? 1 : 0;
    }
    return rolled >= min_gain * left &&
           any_slot([&](int slot) { return is(slot, Slot::Place::Inside) && node(slot).op == Op::Matmul; });
  }

  const Program& program_;
  const Sequence& sequence_;
  const Loop& loop_;
  std::vector<Slot>& slots_;
  int period_;
};

}  // namespace

void place_slots(const Program& program, const Sequence& sequence, Loop& loop) {
  loop.refusal = SlotPlacer(program, sequence, loop).run();
}

}  // namespace warmfuse::passes::roll
