#pragma once

#include "ir/program.h"

namespace warmfuse::ir {

/// A snapshot stands for an input whose memory may change once the forward has run. No backward pass reads that memory.
inline bool is_snapshot(const Node& node) { return node.op == Op::Alias && node.origin.saving == Saving::Keep; }

/// The forward nodes that a backward pass computes again instead of reading them from memory.
///
/// Those are the views, the nodes under `checkpoint`, and the short elementwise chains that start from at most one
/// full-size value and that the forward pass has no reason to store. The choice does not depend on sizes.
/// What reads a snapshot at its full size is saved in its place, which spares a copy.
PerNode<bool> choose_recomputed(const Program& program);

}  // namespace warmfuse::ir
