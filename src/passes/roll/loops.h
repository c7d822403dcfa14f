#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "passes/roll/sequence.h"

namespace warmfuse::passes::roll {

/// Where the steps of a slot find one of their operands.
struct Link {
  enum class Kind : std::uint8_t {
    Same,   ///< It is one node from before the loop, or an equal constant in each turn.
    Near,   ///< It is the value that `slot` had, `lag` turns before.
    Outer,  ///< Each turn has its own: a source, or a node from before the loop.
  };
  Kind kind = Kind::Same;
  int slot = 0;
  int lag = 0;
};

/// Whether each turn can make the node for itself.
inline bool is_literal(const ir::Node& node) {
  return !node.tracked && (node.op == ir::Op::Constant || node.op == ir::Op::Iota);
}

/// The steps that stand at one place in their turns.
struct Slot {
  enum class Place : std::uint8_t {
    Inside,  ///< In the body.
    Once,    ///< All turns compute the same, so the first one's serves.
    Before,  ///< They stay as they are, ahead of the scan.
    After,   ///< They stay as they are, behind it.
  };
  Place place = Place::Inside;
  std::vector<Link> links;
  /// For how many turns the body carries its value.
  int lags = 0;
  /// Whether nodes outside the body read each turn's value.
  bool is_stacked = false;
};

/// Turns that follow each other, and the plan for making a scan of them.
struct Loop {
  /// The position of its first step, and all steps of the program.
  int first = 0;
  std::span<const ir::Id> steps;
  int turns = 0;
  std::vector<Slot> slots;
  /// Why it stays as it was recorded; empty if it does not.
  std::string_view refusal;

  int period() const { return static_cast<int>(slots.size()); }
  int end() const { return first + turns * period(); }
  /// A negative turn is among the steps before the loop.
  ir::Id at(int turn, int slot) const { return steps[first + turn * period() + slot]; }
};

/// The long loops that multiply matrices. Those without a refusal are in order, and do not overlap.
std::vector<Loop> find_loops(const ir::Program& program, const Sequence& sequence);

/// Chooses the place of each slot of a loop that has its links, or gives it a refusal.
void place_slots(const ir::Program& program, const Sequence& sequence, Loop& loop);

}  // namespace warmfuse::passes::roll
