#include "jit/cpu/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <memory>

#include "jit/cpu/cpu_count.h"
#include "jit/cpu/team.h"
#include "support/settings.h"

namespace warmfuse::exec::cpu {
namespace {

constinit std::atomic<int> known_thread_count = 0;
/// Set while a caller uses, or makes, the team.
constinit std::atomic_flag busy;
/// Never destroyed, so loops still run in the destructors of statics, and exit waits for no thread.
constinit Team* team = nullptr;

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

void parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task) {
  if (count <= 1 || thread_count() == 1 || busy.test_and_set(std::memory_order_acquire)) {
    for (std::int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  const std::unique_ptr<std::atomic_flag, ClearFlag> turn(&busy);
  if (team == nullptr) team = new Team(thread_count(), available_cpus());
  team->run(count, task);
}

}  // namespace warmfuse::exec::cpu
