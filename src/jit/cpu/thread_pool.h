#pragma once

#include <cstdint>

#include "support/function_ref.h"

namespace warmfuse::exec::cpu {

/// The threads that share a parallel loop, the caller included: WARMFUSE_NUM_THREADS, or else what the
/// affinity mask and the cgroup quota allow.
int thread_count();
/// Chooses that number, unless it has been used already: cores are planned for it.
void propose_thread_count(int count);

/// Runs `task(0)` .. `task(count - 1)` and returns when all are done. Each thread starts on its own contiguous
/// share, so that consecutive loops over the same rows find them in its cache, and then takes from the others.
/// While the pool is busy, as in a nested or concurrent call, the caller runs all tasks itself.
/// The first exception of a task is thrown on here.
void parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task);

/// A parallel region of another library's pool: calls `enter(0)` on this thread and `enter(1)`, `enter(2)` ... on the
/// pool's, all at once, and returns when they have. `enter` does not throw.
using ParallelRegion = FunctionRef<void(FunctionRef<void(int)> enter)>;

/// Runs `body` inside `region`, which has up to `threads` threads. They take the place of ours in this thread's
/// parallel loops, so that a process whose other pool spins between its own loops has no two that compete for the
/// processors.
void on_borrowed_threads(int threads, ParallelRegion region, FunctionRef<void()> body);

}  // namespace warmfuse::exec::cpu
