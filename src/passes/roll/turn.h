#pragma once

#include <vector>

#include "ir/scan.h"
#include "passes/roll/loops.h"

namespace warmfuse::passes::roll {

/// One turn of a loop, as the body of a scan.
struct Turn {
  ir::BodyPtr body;
  /// Per input of the body: the recorded node that it starts as or shares, or else one for each turn. For an untracked
  /// Scalar the input is one number.
  std::vector<std::vector<ir::Id>> operands;
  /// Per slot: its node in the body if it is stacked, or what it checks if it is a Check.
  std::vector<ir::Id> stacked;
  std::vector<ir::Id> checked;
  /// Per slot: the carry with its latest value. Those with older values follow.
  std::vector<std::size_t> carries;
};

Turn make_turn(const ir::Program& recorded, const Loop& loop);

inline bool is_number(const ir::Node& node) { return node.op == ir::Op::Scalar && !node.tracked; }

}  // namespace warmfuse::passes::roll
