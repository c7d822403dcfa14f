#pragma once

#include "jit/executable.h"
#include "passes/pipeline.h"

namespace warmfuse::exec::cpu {

Built build(ir::Program&& program, passes::PassMask disabled);

}  // namespace warmfuse::exec::cpu
