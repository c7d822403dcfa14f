#pragma once

#include "jit/executable.h"
#include "passes/pipeline.h"

namespace warmfuse::exec::cpu {

Built build(ir::Program&& program, passes::PassMask disabled);

/// Returns this thread's workspace to the system.
void release_workspace();

}  // namespace warmfuse::exec::cpu
