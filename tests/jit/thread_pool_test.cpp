#include "jit/cpu/thread_pool.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <algorithm>
#include <latch>
#include <stdexcept>

#include "child_process.h"
#include "jit/cpu/team.h"
#include "temporary_folder.h"

namespace warmfuse::exec::cpu {
namespace {

void expect_each_task_once(Team& team, int count) {
  std::vector<int> runs(count);
  team.run(count, [&](std::int64_t index) { ++runs.at(index); });
  ASSERT_EQ(std::ranges::count(runs, 1), count);
}

std::int64_t parallel_sum_below(int count) {
  std::atomic<std::int64_t> sum = 0;
  parallel_for(count, [&](std::int64_t index) { sum += index; });
  return sum;
}

/// Runs `task` once on each member, which only ends if all of them take part.
void run_on_each_member(Team& team, int size, const std::function<void(std::int64_t)>& task) {
  std::latch everyone(size);
  team.run(size, [&](std::int64_t index) {
    everyone.arrive_and_wait();
    task(index);
  });
}

void wait_until_workers_sleep() {
  const auto is_awake_worker = [](const std::filesystem::path& thread) {
    const std::string status = read_bytes(thread / "stat");
    return status.find("(warmfuse) R") != std::string::npos;
  };
  while (std::ranges::any_of(files_in("/proc/self/task"), is_awake_worker)) std::this_thread::yield();
}

TEST(Team, RunsEachTaskOnceAtAnySize) {
  for (const int size : {1, 2, 3, 64}) {
    Team team(size, 2);
    for (const int count : {0, 1, 2, 3, 63, 64, 65, 10'000}) expect_each_task_once(team, count);
  }
}

TEST(Team, LateWorkersDoNotConfuseOneLoopWithTheNext) {
  Team team(4, 4);
  for (int loop = 0; loop < 20'000; ++loop) expect_each_task_once(team, 2 + loop % 7);
}

TEST(Team, IdleWorkersSleepAndAllWakeAgain) {
  constexpr int size = 23;  // Three levels of followers.
  Team team(size, 2);
  for (int round = 0; round < 3; ++round) {
    wait_until_workers_sleep();
    std::atomic<int> arrived = 0;
    run_on_each_member(team, size, [&](std::int64_t) { ++arrived; });
    EXPECT_EQ(arrived, size);
  }
}

TEST(Team, AMemberStartsOnTheSameShareEachTime) {
  Team team(4, 2);
  std::vector<std::thread::id> first(4);
  run_on_each_member(team, 4, [&](std::int64_t index) { first[index] = std::this_thread::get_id(); });
  EXPECT_EQ(first[0], std::this_thread::get_id());
  wait_until_workers_sleep();
  run_on_each_member(team, 4, [&](std::int64_t index) { EXPECT_EQ(first[index], std::this_thread::get_id()); });
}

TEST(Team, OthersTakeOverTheShareOfAMemberThatIsHeldUp) {
  Team team(2, 2);
  std::latch the_rest(99);
  std::vector<std::thread::id> runners(100);
  team.run(100, [&](std::int64_t index) {
    runners[index] = std::this_thread::get_id();
    index == 0 ? the_rest.wait() : the_rest.count_down();
  });
  EXPECT_NE(runners[0], runners[99]);
}

TEST(Team, TheCallerWaitsForALongTask) {
  Team team(2, 2);
  bool finished = false;
  run_on_each_member(team, 2, [&](std::int64_t index) {
    if (index == 0) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    finished = true;
  });
  EXPECT_TRUE(finished);
}

TEST(Team, WorkersAreLeftUnpinned) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  Team team(3, 3);
  run_on_each_member(team, 3, [&](std::int64_t) {
    cpu_set_t own;
    ASSERT_EQ(sched_getaffinity(0, sizeof own, &own), 0);
    EXPECT_TRUE(CPU_EQUAL(&own, &allowed));
  });
}

TEST(Team, AWorkersExceptionReachesTheCallerAndTheTeamGoesOn) {
  Team team(3, 2);
  const auto throw_on_workers = [](std::int64_t index) {
    if (index != 0) throw std::runtime_error("from a task");
  };
  EXPECT_THAT([&] { run_on_each_member(team, 3, throw_on_workers); },
              ::testing::ThrowsMessage<std::runtime_error>("from a task"));
  expect_each_task_once(team, 100);
}

TEST(ParallelFor, WorksAfterAnException) {
  EXPECT_THROW(parallel_for(100, [](std::int64_t) { throw std::runtime_error("from a task"); }), std::runtime_error);
  EXPECT_EQ(parallel_sum_below(100), 4950);
}

TEST(ParallelFor, Nests) {
  std::atomic<std::int64_t> total = 0;
  parallel_for(8, [&](std::int64_t) { total += parallel_sum_below(100); });
  EXPECT_EQ(total, 8 * 4950);
}

TEST(ParallelFor, ManyThreadsMayCallAtOnce) {
  std::vector<std::jthread> callers(4);
  for (auto& caller : callers) {
    caller = std::jthread([] {
      for (int loop = 0; loop < 500; ++loop) ASSERT_EQ(parallel_sum_below(100), 4950);
    });
  }
}

TEST(ParallelFor, AChildForkedDuringALoopHasWorkersOfItsOwn) {
  const int count = thread_count();
  std::latch running(1);
  std::latch forked(1);
  const std::jthread busy([&] {
    parallel_for(2, [&](std::int64_t index) {
      if (index == 0) running.count_down();
      forked.wait();
    });
  });
  running.wait();
  EXPECT_TRUE(passes_in_child([&] {
    std::latch everyone(count);
    parallel_for(count, [&](std::int64_t) { everyone.arrive_and_wait(); });
    EXPECT_EQ(parallel_sum_below(100), 4950);
  }));
  forked.count_down();
}

/// A region of new threads, which `guests` lists.
void lend_threads(int threads, std::vector<std::thread::id>& guests, FunctionRef<void()> body) {
  const auto region = [&](FunctionRef<void(int)> enter) {
    std::vector<std::jthread> pool;
    for (int member = 1; member < threads; ++member) guests.push_back(pool.emplace_back(enter, member).get_id());
    enter(0);
  };
  on_borrowed_threads(threads, region, body);
}

TEST(BorrowedThreads, RunTheLoopsInPlaceOfOurOwn) {
  const int count = thread_count();
  std::vector<std::thread::id> guests;
  std::vector<std::thread::id> runners(count);
  lend_threads(count + 2, guests, [&] {
    std::latch everyone(count);
    parallel_for(count, [&](std::int64_t index) {
      everyone.arrive_and_wait();
      runners[index] = std::this_thread::get_id();
      EXPECT_EQ(parallel_sum_below(100), 4950);
    });
  });
  guests.resize(count - 1);  // Those beyond the thread count stay out.
  guests.push_back(std::this_thread::get_id());
  EXPECT_THAT(runners, testing::UnorderedElementsAreArray(guests));
}

TEST(BorrowedThreads, NeedNotArrive) {
  const auto alone = [](FunctionRef<void(int)> enter) {
    enter(0);
    enter(1);
  };
  on_borrowed_threads(2, alone, [] { EXPECT_EQ(parallel_sum_below(100), 4950); });
}

TEST(BorrowedThreads, AreGivenBackAfterAnException) {
  std::vector<std::thread::id> guests;
  const auto fail = [] { parallel_for(9, [](std::int64_t) { throw std::out_of_range("task"); }); };
  EXPECT_THROW(lend_threads(2, guests, fail), std::out_of_range);
  EXPECT_EQ(parallel_sum_below(100), 4950);
}

}  // namespace
}  // namespace warmfuse::exec::cpu
