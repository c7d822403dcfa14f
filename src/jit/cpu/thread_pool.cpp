#include "jit/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>

#include "jit/cpu/cpu_count.h"
#include "jit/cpu/team.h"
#include "support/interrupt.h"
#include "support/settings.h"

namespace warmfuse::exec::cpu {
namespace {

constinit std::atomic<int> known_thread_count = 0;
/// Set while a caller uses, or makes, the team.
constinit std::atomic_flag busy;
/// Never destroyed, so loops still run in the destructors of statics, and exit waits for no thread.
constinit Team* team = nullptr;

/// What this thread's loops run on in place of `team`.
struct Loan {
  Team team;
  std::atomic_flag busy = {};
};
constinit thread_local Loan* loan = nullptr;

// A child has none of the workers, so it makes a team of its own when it needs one.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  team = nullptr;
  busy.clear();
});

struct ClearFlag {
  void operator()(std::atomic_flag* flag) const { flag->clear(std::memory_order_release); }
};

}  // namespace

int thread_count() {
  int count = known_thread_count.load(std::memory_order_relaxed);
  if (count == 0) {
    const std::optional<int> wanted = settings().num_threads;
    count = wanted ? *wanted : available_cpus();
    known_thread_count.store(count, std::memory_order_relaxed);
  }
  return count;
}

void propose_thread_count(int count) {
  int unknown = 0;
  known_thread_count.compare_exchange_strong(unknown, count, std::memory_order_relaxed);
}

void parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task) {
  std::atomic_flag& taken = loan != nullptr ? loan->busy : busy;
  if (count <= 1 || thread_count() == 1 || taken.test_and_set(std::memory_order_acquire)) {
    for (std::int64_t index = 0; index < count; ++index) {
      if (index > 0) InterruptibleScope::poll();
      task(index);
    }
    return;
  }
  const std::unique_ptr<std::atomic_flag, ClearFlag> turn(&taken);
  if (loan != nullptr) return loan->team.run(count, task);
  if (team == nullptr) team = new Team(thread_count(), available_cpus());
  team->run(count, task);
}

void on_borrowed_threads(int threads, ParallelRegion region, FunctionRef<void()> body) {
  if (loan != nullptr) return body();
  static const int cpus = available_cpus();
  const int size = std::clamp(threads, 1, thread_count());
  Loan borrowed{.team = Team(size, cpus, Team::OfGuests())};
  std::exception_ptr error;
  region([&](int member) {
    if (member >= size) return;
    loan = &borrowed;  // A guest too, so that a loop within one of its tasks starts no threads.
    if (member > 0) {
      borrowed.team.serve(member);
    } else {
      try {
        body();
      } catch (...) {
        error = std::current_exception();
      }
      borrowed.team.dismiss();
    }
    loan = nullptr;
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace warmfuse::exec::cpu
