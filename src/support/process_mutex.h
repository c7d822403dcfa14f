#pragma once

#include <cstdint>
#include <mutex>

namespace warmfuse {

/// The locks of process-wide state, outermost first: a thread that holds one may take only later ones.
enum class Lock : std::uint8_t { Fork, Kernels, Functions, Linker, Tables, Labels, Random, Trace, Count };

/// All of them are held across a fork, so that a child never inherits one that it could not get.
std::mutex& process_mutex(Lock lock);

/// Makes a fork wait until the end of the scope. It is for work that many threads may do at once, under locks that a
/// child must not inherit, such as those inside LLVM. A thread may be in only one, and enters it with no lock held.
class DelayFork {
 public:
  DelayFork();
  DelayFork(const DelayFork&) = delete;
  DelayFork& operator=(const DelayFork&) = delete;
  ~DelayFork();
};

}  // namespace warmfuse
