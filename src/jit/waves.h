#pragma once

#include <span>

#include "jit/task.h"

// A wave is tasks that do not depend on each other, and so can share a launch. These reorder what is done to each
// parameter into waves.
namespace warmfuse::exec {

/// Of each run of the optimizer's loops.
void form_update_waves(const ir::Program& program, const codegen::Schedule& schedule, std::span<Task> tasks);
/// Of those, and of the forward's casts for mixed precision.
void form_waves(const ir::Program& program, const codegen::Schedule& schedule, std::vector<Task>& tasks);

}  // namespace warmfuse::exec
