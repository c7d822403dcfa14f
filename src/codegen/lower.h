#pragma once

#include "codegen/loop_builder.h"
#include "codegen/schedule.h"

namespace warmfuse::codegen {

/// Turns a group into a loop. For a matmul it is the epilogue, which has no stores if there is none.
Loop lower(const ir::Program& program, const Schedule& schedule, const Group& group);

}  // namespace warmfuse::codegen
