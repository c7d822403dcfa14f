#pragma once

#include "jit/task.h"

namespace warmfuse::exec::cuda {

/// Reorders what is done to each parameter into waves of tasks that do not depend on each other, and so can share
/// launches: the forward's casts for mixed precision, and each run of the optimizer's loops.
void form_waves(const ir::Program& program, const codegen::Schedule& schedule, std::vector<Task>& tasks);

}  // namespace warmfuse::exec::cuda
