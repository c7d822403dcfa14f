#pragma once

#include <cstdint>
#include <mutex>

namespace warmfuse {

/// The locks of process-wide state, outermost first: a thread that holds one may take only later ones.
enum class Lock : std::uint8_t { Kernels, Functions, Linker, Tables, Labels, Random, Trace, Count };

/// All of them are held across a fork, so that a child never inherits one that it could not get.
std::mutex& process_mutex(Lock lock);

}  // namespace warmfuse
