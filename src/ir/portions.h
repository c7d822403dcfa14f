#pragma once

#include "ir/builder.h"

// A sharded tensor is divided by rows, and each rank has a portion. All portions have as many rows, so zeros fill up
// the last ones.
namespace warmfuse::ir {

/// The shape of each portion.
Shape portion_shape(const Shape& whole, std::int64_t ranks);
/// The portions of all ranks, end to end.
Value padded_for(Value whole, std::int64_t ranks);
/// The portion of one rank.
Value portion_of(Value whole, std::int64_t rank, std::int64_t ranks);

/// Whether it is the AllGather that reading a sharded tensor records. Unlike other exchanges, place_gathers may move,
/// repeat and drop it. It is marked as early, since it has its group to itself, and as a value to compute again.
inline bool is_gather_for_read(const Node& node) {
  return node.op == Op::AllGather && node.origin.saving == Saving::Recompute && node.attrs.as<attr::Ranks>().early;
}
bool reads_portions(const Program& program);

/// For each such gather, and each view or cast of one: that gather. Otherwise `no_id`. No backward pass is to keep
/// these values, or every rank would hold the whole model.
PerNode<Id> gathers_behind(const Program& program);

}  // namespace warmfuse::ir
