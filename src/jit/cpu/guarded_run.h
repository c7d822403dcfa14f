#pragma once

#include <memory>

#include "jit/executable.h"
#include "jit/memory_plan.h"
#include "support/settings.h"

namespace warmfuse::exec::cpu {

/// Runs `executable` with the scalar table, each input, each result and each temporary in a GuardedBlock of just its
/// size, and with what it should only read made read-only. So a stray access ends the process where it happens.
/// `plan` must keep its temporaries separate.
std::unique_ptr<const Executable> with_guard_pages(std::unique_ptr<const Executable> executable,
                                                   const ir::Program& program, const MemoryPlan& plan, GuardedEnd end);

}  // namespace warmfuse::exec::cpu
