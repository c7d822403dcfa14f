#include "support/process_mutex.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <thread>

namespace warmfuse {
namespace {

constinit std::array<std::mutex, static_cast<std::size_t>(Lock::Count)> mutexes;

constinit std::atomic<int> fork_delays = 0;

void lock_all() {
  for (std::mutex& mutex : mutexes) {
    mutex.lock();
    // The first keeps new delays out. Those under way may need the others.
    while (fork_delays != 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void unlock_all() {
  for (std::mutex& mutex : mutexes) mutex.unlock();
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(lock_all, unlock_all, unlock_all);

}  // namespace

std::mutex& process_mutex(Lock lock) { return mutexes[static_cast<std::size_t>(lock)]; }

DelayFork::DelayFork() {
  const std::scoped_lock lock(process_mutex(Lock::Fork));
  ++fork_delays;
}

DelayFork::~DelayFork() { --fork_delays; }

}  // namespace warmfuse
