// The batches of several threads, with recipes whose progress the test controls.

#include "jit/kernel_cache.h"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <future>
#include <random>
#include <thread>

#include "child_process.h"
#include "jit/cpu/thread_pool.h"
#include "support/error.h"

namespace warmfuse::exec {
namespace {

/// Something that one thread waits for and another does. A wait that would never end fails the test.
class Signal {
 public:
  void give() { given_.set_value(); }
  void await() const { EXPECT_EQ(seen_.wait_for(std::chrono::minutes(1)), std::future_status::ready); }

 private:
  std::promise<void> given_;
  std::future<void> seen_ = given_.get_future();
};

/// A kernel that no earlier run has left in the disk cache. Its address is that of this object.
struct FakeKernel {
  KernelHandle request(KernelBatch& batch) {
    const auto compile = [this] {
      while_compiling(++attempts);
      return std::string("code");
    };
    const auto load = [this](std::string_view) { return LoadedCode{.entry = this, .owner = {}, .bytes = 1}; };
    return batch.request(key, [&] { return KernelRecipe{.name = "fake", .compile = compile, .load = load}; });
  }

  std::function<void(int attempt)> while_compiling = [](int) {};
  std::atomic<int> attempts = 0;
  cache::Key key = {.low = std::random_device()(), .high = std::random_device()()};
};

/// How many of `kernels` one batch of them has compiled.
std::int64_t load_batch(std::initializer_list<FakeKernel*> kernels) {
  KernelBatch batch;
  for (FakeKernel* const kernel : kernels) kernel->request(batch);
  const KernelBatch::Outcome outcome = batch.load();
  const std::vector<KernelHandle> handles = batch.take_latest();
  for (std::size_t i = 0; i < handles.size(); ++i) EXPECT_EQ(handles[i]->as<FakeKernel*>(), kernels.begin()[i]);
  EXPECT_EQ(outcome.loaded, 0);
  return outcome.compiled;
}

TEST(KernelBatches, OneBatchCompilesOnSeveralThreads) {
  if (cpu::thread_count() == 1) GTEST_SKIP() << "there is one thread";
  Signal first_begun;
  Signal second_begun;
  FakeKernel first{.while_compiling = [&](int) {
    first_begun.give();
    second_begun.await();
  }};
  FakeKernel second{.while_compiling = [&](int) {
    second_begun.give();
    first_begun.await();
  }};
  EXPECT_EQ(load_batch({&first, &second}), 2);
}

TEST(KernelBatches, AThreadCompilesItsOwnKernelsWhileAnotherCompilesOneThatBothWant) {
  for (const bool shared_first : {false, true}) {
    Signal shared_begun;
    Signal own_done;
    FakeKernel shared{.while_compiling = [&](int) {
      shared_begun.give();
      own_done.await();
    }};
    FakeKernel own{.while_compiling = [&](int) { own_done.give(); }};
    const std::jthread other([&] { EXPECT_EQ(load_batch({&shared}), 1); });
    shared_begun.await();
    EXPECT_EQ(shared_first ? load_batch({&shared, &own}) : load_batch({&own, &shared}), 1);
    EXPECT_EQ(shared.attempts, 1);
  }
}

TEST(KernelBatches, AFailureIsThrownOnlyInTheThreadThatMetIt) {
  Signal shared_begun;
  Signal own_done;
  FakeKernel shared{.while_compiling = [&](int attempt) {
    if (attempt > 1) return;
    shared_begun.give();
    own_done.await();
    fail("out of luck");
  }};
  FakeKernel own{.while_compiling = [&](int) { own_done.give(); }};
  const std::int64_t before = kernels_in_memory();
  std::jthread other([&] { EXPECT_THROW(load_batch({&shared}), Error); });
  shared_begun.await();
  EXPECT_EQ(load_batch({&shared, &own}), 2);
  other.join();
  EXPECT_EQ(kernels_in_memory(), before);
}

TEST(KernelBatches, AChildFindsAKernelThatWasBeingCompiledAsItWasForked) {
  Signal begun;
  Signal forking;
  Signal forked;
  FakeKernel kernel{.while_compiling = [&](int) {
    begun.give();
    forking.await();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));  // A fork that did not wait would come now.
  }};
  const std::jthread other([&] {
    KernelHandle kept;
    {
      KernelBatch batch;
      kept = kernel.request(batch);
      batch.load();
    }
    forked.await();
  });
  begun.await();
  forking.give();
  EXPECT_TRUE(passes_in_child([&] { EXPECT_EQ(load_batch({&kernel}), 0); }));
  forked.give();
}

}  // namespace
}  // namespace warmfuse::exec
