#pragma once

#include <cstdint>

#include "support/function_ref.h"

namespace warmfuse::exec::cpu {

/// The threads that share a parallel loop, the caller included: WARMFUSE_NUM_THREADS, or else what the
/// affinity mask and the cgroup quota allow.
int thread_count();

/// Runs `task(0)` .. `task(count - 1)` and returns when all are done. Each thread starts on its own contiguous
/// share, so that consecutive loops over the same rows find them in its cache, and then takes from the others.
/// While the pool is busy, as in a nested or concurrent call, the caller runs all tasks itself.
/// The first exception of a task is thrown on here.
void parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task);

}  // namespace warmfuse::exec::cpu
