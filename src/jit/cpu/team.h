#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

#include "jit/cpu/float_mode.h"
#include "support/function_ref.h"

namespace warmfuse::exec::cpu {

/// Threads that share one loop at a time. Member 0 is whoever calls `run`; the others are workers, which spin for a
/// moment after a loop and then sleep.
///
/// A loop is over when its tasks are, whoever ran them. So a worker that is asleep or has lost its processor holds
/// nobody up, unless it is in the middle of a task.
class Team {
 public:
  /// Starts `size - 1` workers. With more members than `cpus`, those that wait yield their processor.
  Team(int size, int cpus);
  /// Starts no workers. Threads from elsewhere may stand in for any of them, by `serve`, until `dismiss`.
  struct OfGuests {};
  Team(int size, int cpus, OfGuests /*unused*/);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  /// Runs `task(0)` .. `task(count - 1)`. After an exception the tasks not yet begun are skipped, and it is thrown
  /// on here. Calls must not overlap. All tasks run in the caller's FloatMode.
  void run(std::int64_t count, FunctionRef<void(std::int64_t)> task);

  /// Works as `member` until the team is dismissed.
  void serve(int member);
  /// Makes each `serve` return, even one that has yet to begin.
  void dismiss();

 private:
  // Two lines, since processors fetch them in pairs.
  static constexpr std::size_t line = 128;

  /// Where one thread sleeps until another has news for it.
  class Bed {
   public:
    template <class Ready>
    void sleep_until(const Ready& ready);
    void wake();

   private:
    std::atomic<std::uint32_t> occupied_ = 0;
  };

  /// Unclaimed tasks. The owner takes from the front, and others from the back.
  struct alignas(8) Range {
    std::uint32_t begin;
    std::uint32_t end;
  };

  struct alignas(8) Announcement {
    std::uint32_t serial;
    std::int32_t members;  ///< How many take part; 0 tells the workers to end.
  };

  struct Member {
    alignas(line) std::atomic<Range> share;
    alignas(line) Bed bed;
  };

  void announce(int members);
  void wake_followers(int member, int members);
  void work(int member, int members);
  void drain(std::atomic<Range>& share, bool from_front);
  void execute(std::uint32_t index) noexcept;

  std::vector<Member> members_;
  std::vector<std::thread> workers_;
  int size_;
  bool oversubscribed_;

  alignas(line) std::atomic<Announcement> announcement_;
  std::atomic<int> caller_cpu_ = -1;
  // Only a thread that holds an unfinished task may use these, for only then can the loop not end under it.
  const FunctionRef<void(std::int64_t)>* task_ = nullptr;
  std::int64_t first_ = 0;
  FloatMode mode_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;

  alignas(line) std::atomic<std::int64_t> unfinished_ = 0;
};

}  // namespace warmfuse::exec::cpu
