#pragma once

#include "ir/collective.h"
#include "jit/ranks/group.h"

namespace warmfuse::runtime {

/// The attributes of a collective on the group of that id.
inline ir::attr::Ranks ranks_of(int group, int peer = 0, ir::Label label = 0) {
  const exec::ranks::Group& found = exec::ranks::group(group);
  return {.group = group, .size = found.size(), .rank = found.rank, .peer = peer, .label = label};
}

/// An exchange on a group that no other code uses, which so may start as soon as its operand is ready.
inline ir::Value early_exchange(ir::Op op, ir::Value x, int group, ir::Label label) {
  ir::attr::Ranks ranks = ranks_of(group, 0, label);
  ranks.early = true;
  return collective(op, x, ranks);
}

/// Dividing first keeps a sum of 16-bit numbers in range.
inline ir::Value share_of_mean(ir::Value x, int ranks) {
  return ranks == 1 ? x : cast(cast(x, ir::widened(x.dtype())) * (1.0 / ranks), x.dtype());
}

}  // namespace warmfuse::runtime
