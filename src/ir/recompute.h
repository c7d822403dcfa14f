#pragma once

#include "ir/program.h"

namespace warmfuse::ir {

/// The forward nodes that a backward pass computes again instead of reading them from memory.
///
/// Those are the views, the nodes under `checkpoint`, and the short elementwise chains that start from at most one
/// full-size value and that the forward pass has no reason to store. The choice does not depend on sizes.
PerNode<bool> choose_recomputed(const Program& program);

}  // namespace warmfuse::ir
