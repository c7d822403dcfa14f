#include "jit/cpu/team.h"

#include <fmt/format.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <system_error>
#include <utility>

#include "support/interrupt.h"
#include "support/log.h"

namespace warmfuse::exec::cpu {
namespace {

using std::chrono::microseconds;

// Longer than the gap between two loops of a step; waking a sleeper takes tens of microseconds.
constexpr microseconds worker_patience(200);
// The caller's wake-up would delay the whole step, so it outlasts any usual task.
constexpr microseconds caller_patience(1000);
// Each member wakes this many others, so that nobody makes 63 system calls before it starts.
constexpr int followers = 4;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Polls `ready` for as long as `patience`, and returns its last answer.
template <class Ready>
bool spin_until(const Ready& ready, microseconds patience, bool yield) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  do {
    if (yield) sched_yield();
    for (int poll = 0; poll < 16; ++poll) {
      relax();
      if (ready()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

/// Moves a thread off `cpu` and leaves it unpinned. Linux may otherwise keep it beside the thread that made or woke
/// it for a second or more, while other processors idle.
void move_off(pthread_t thread, int cpu) {
  cpu_set_t allowed;
  if (cpu < 0 || pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (pthread_setaffinity_np(thread, sizeof others, &others) == 0) {
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
  }
}

}  // namespace

// The sleeper writes its flag and then reads the news; the waker writes the news and then reads the flag. All four
// are sequentially consistent, so at least one of the two sees the other.
template <class Ready>
void Team::Bed::sleep_until(const Ready& ready) {
  while (true) {
    occupied_.store(1);
    if (ready()) break;
    syscall(SYS_futex, &occupied_, FUTEX_WAIT_PRIVATE, 1, nullptr);
  }
  occupied_.store(0);
}

void Team::Bed::wake() {
  if (occupied_.load() != 0 && occupied_.exchange(0) != 0) syscall(SYS_futex, &occupied_, FUTEX_WAKE_PRIVATE, 1);
}

Team::Team(int size, int cpus, OfGuests /*unused*/) : members_(size), size_(size), oversubscribed_(size > cpus) {}

Team::Team(int size, int cpus) : Team(size, cpus, OfGuests()) {
  workers_.reserve(size);
  try {
    for (int member = 1; member < size; ++member) {
      const pthread_t worker = workers_.emplace_back(&Team::serve, this, member).native_handle();
      pthread_setname_np(worker, "warmfuse worker");
      move_off(worker, sched_getcpu());
    }
  } catch (const std::system_error& error) {
    size_ = static_cast<int>(workers_.size()) + 1;
    warn(fmt::format("running on {} of {} threads: {}", size_, size, error.code().message()));
  }
}

Team::~Team() {
  dismiss();
  for (std::thread& worker : workers_) worker.join();
}

void Team::dismiss() {
  announce(0);
  for (Member& member : members_) member.bed.wake();
}

void Team::run(std::int64_t count, FunctionRef<void(std::int64_t)> task) {
  task_ = &task;
  mode_ = FloatMode::current();
  caller_cpu_.store(sched_getcpu(), std::memory_order_relaxed);
  // A range counts in 32 bits, so a longer loop takes several rounds.
  constexpr std::int64_t max_round = std::numeric_limits<std::uint32_t>::max();
  for (std::int64_t first = 0; first < count; first += max_round) {
    const std::int64_t tasks = std::min(count - first, max_round);
    const int members = static_cast<int>(std::min<std::int64_t>(tasks, size_));
    first_ = first;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int member = 0; member < members; ++member) {
      const Range share = {.begin = static_cast<std::uint32_t>(tasks * member / members),
                           .end = static_cast<std::uint32_t>(tasks * (member + 1) / members)};
      members_[member].share.store(share, std::memory_order_release);
    }
    announce(members);
    wake_followers(0, members);
    work(0, members);

    const auto finished = [&] { return unfinished_.load() == 0; };
    if (!spin_until(finished, caller_patience, oversubscribed_)) members_[0].bed.sleep_until(finished);
    if (error_) {
      failed_.store(false, std::memory_order_relaxed);
      std::rethrow_exception(std::exchange(error_, nullptr));
    }
  }
}

void Team::announce(int members) {
  announcement_.store({.serial = announcement_.load(std::memory_order_relaxed).serial + 1, .members = members});
}

void Team::wake_followers(int member, int members) {
  const int first = member * followers + 1;
  for (int follower = first; follower < std::min(first + followers, members); ++follower) members_[follower].bed.wake();
}

void Team::serve(int member) {
  Announcement latest = {};
  const auto called = [&] {
    const std::uint32_t seen = latest.serial;
    latest = announcement_.load();
    return latest.serial != seen && (member < latest.members || latest.members == 0);
  };
  while (true) {
    if (!spin_until(called, worker_patience, oversubscribed_)) members_[member].bed.sleep_until(called);
    if (latest.members == 0) return;
    const int cpu = sched_getcpu();
    if (!oversubscribed_ && cpu == caller_cpu_.load(std::memory_order_relaxed)) move_off(pthread_self(), cpu);
    wake_followers(member, latest.members);
    work(member, latest.members);
  }
}

// A worker may arrive after its loop has ended. It then finds empty shares, or tasks of a later loop, which are as
// good: it looks at the loop only after it has claimed one.
void Team::work(int member, int members) {
  drain(members_[member].share, true);
  for (int step = 1; step < members && unfinished_.load(std::memory_order_relaxed) != 0; ++step) {
    drain(members_[(member + step) % members].share, false);
  }
}

void Team::drain(std::atomic<Range>& share, bool from_front) {
  std::int64_t done = 0;
  Range range = share.load(std::memory_order_relaxed);
  while (range.begin < range.end) {
    Range rest = range;
    const std::uint32_t index = from_front ? rest.begin++ : --rest.end;
    if (!share.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) continue;
    if (done == 0) mode_.enter();
    execute(index);
    ++done;
    range = rest;
  }
  if (done != 0 && unfinished_.fetch_sub(done) == done) members_[0].bed.wake();
}

void Team::execute(std::uint32_t index) noexcept {
  if (failed_.load(std::memory_order_relaxed)) return;
  try {
    InterruptibleScope::poll();
    (*task_)(first_ + index);
  } catch (...) {
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
}

}  // namespace warmfuse::exec::cpu
