#pragma once

#include "ir/program.h"

namespace warmfuse::passes {

/// Gathers each sharded tensor a little before its first use, and again for the backward and for each pipeline chunk,
/// so that its memory is free in between. A weight that is only used in 16 bits travels in those. Runs after all
/// differentiation and before any pass that decides by sizes, so that ranks with other batches gather in one order.
ir::Program place_gathers(ir::Program program);

}  // namespace warmfuse::passes
