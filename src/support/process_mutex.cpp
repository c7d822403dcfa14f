#include "support/process_mutex.h"

#include <pthread.h>

#include <array>

namespace warmfuse {
namespace {

constinit std::array<std::mutex, static_cast<std::size_t>(Lock::Count)> mutexes;

void lock_all() {
  for (std::mutex& mutex : mutexes) mutex.lock();
}

void unlock_all() {
  for (std::mutex& mutex : mutexes) mutex.unlock();
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(lock_all, unlock_all, unlock_all);

}  // namespace

std::mutex& process_mutex(Lock lock) { return mutexes[static_cast<std::size_t>(lock)]; }

}  // namespace warmfuse
