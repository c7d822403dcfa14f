#pragma once

#include <cstdint>
#include <functional>

// What this machine can do at best, on the threads and the instruction set that warmfuse uses.
namespace benchmarks {

/// The least time of several calls, in seconds. On a shared machine that is the one that repeats.
double best_seconds(const std::function<void()>& call);

/// Float32 FLOP/s of multiply-adds on registers.
double fma_peak();
/// The time to copy `bytes` between two buffers, over and over, so from whichever cache holds them.
double copy_seconds(std::int64_t bytes);

}  // namespace benchmarks
