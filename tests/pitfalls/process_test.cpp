// Threads, forks and long lives.

#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <latch>
#include <stop_token>
#include <thread>
#include <vector>

#include "child_process.h"
#include "modes.h"
#include "process_memory.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

using Process = EachMode;

TEST_P(Process, ThreadsThatMissTogetherShareEachKernelAndNoOps) {
  const auto body = [](const Tensor& x) { return sum(softmax(matmul(x, x.t()), 1) * 3 + x.slice(1, 0, 1), 1); };
  constexpr std::size_t count = 8;
  Tensors inputs;
  for (std::size_t i = 0; i < count; ++i) inputs.push_back(randn({5, 9}));

  clear_core_cache();
  const Stats at_start = stats();
  function(body)(inputs[0]);
  const Stats alone = stats();

  clear_core_cache();
  const auto f = function(body);
  Tensors results(count);
  std::latch start(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    threads.emplace_back([&, i] {
      start.arrive_and_wait();
      results[i] = f(inputs[i]);
    });
  }
  threads.clear();

  const auto made = [](const Stats& figures) { return figures.kernels_compiled + figures.kernels_loaded; };
  EXPECT_EQ(kernels_made() - made(alone), made(alone) - made(at_start));
  EXPECT_EQ(stats().launches - alone.launches, std::int64_t{count} * (alone.launches - at_start.launches));
  for (std::size_t i = 0; i < count; ++i) expect_close(results[i], by_oracle(body, inputs[i]));
}

TEST(FirstCall, EightThreadsMakeItTogetherAndRecordOnlyTheirOwnOps) {
  constexpr int count = 8;
  std::latch start(count);
  std::latch all_recording(count);
  const auto f = jit([&](const Tensor& x, int additions) {
    Tensor y = matmul(x, x);
    all_recording.arrive_and_wait();
    for (int i = 0; i < additions; ++i) y = y + x;
    return sum(y);
  });
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 1; i <= count; ++i) {
    threads.emplace_back([&, i] {
      start.arrive_and_wait();
      expect_values(f(full({3, 3}, 1.0 * i), i % 2), {27.0 * i * i + 9.0 * i * (i % 2)}, 0);
    });
  }
}

/// A factor that no earlier run has left in the disk cache.
double new_factor(int index) { return (static_cast<double>(getpid()) * 4096) + index; }

TEST_P(Process, AForkedChildRunsOldAndNewFunctionsWhileTheParentCompiles) {
  constexpr std::int64_t size = 1 << 20;
  const auto old_function = function([](const Tensor& x) { return sum(x + x); });
  const Tensor x = clone(ones({size}, DType::Float64));
  expect_values(old_function(x), {2.0 * size});
  const auto child = [&] {
    expect_values(old_function(x), {2.0 * size});
    const auto new_function = function([](const Tensor& y) { return sum(times_constant(y, new_factor(0))); });
    expect_values(new_function(x), {new_factor(0) * size});
  };
  EXPECT_TRUE(passes_in_child(child));

#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "GCC's AddressSanitizer may leave its own allocator locked in a child, if another thread allocates";
#endif
  const std::jthread compiler([](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i)
      expect_values(times_constant(tensor({1.0}), new_factor(i)), {new_factor(i)}, 0);
  });
  for (int i = 0; i < 8; ++i) EXPECT_TRUE(passes_in_child(child));
  expect_values(old_function(x), {2.0 * size});
}

/// Runs `body` on a stack that a recursion over a thousand layers would overflow.
void on_small_stack(std::function<void()> body) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  pthread_t thread = {};
  const auto start = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&thread, &attributes, start, &body), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

// benchmarks/dynamic.cpp times the same.
TEST_P(Process, WorkGrowsWithTheLayersAndTheStackDoesNot) {
  const auto launches_per_layer = [](int layers) {
    const auto f = function([=](const Tensor& x, const Tensor& w) {
      Tensor y = x;
      for (int i = 0; i < layers; ++i) y = relu(matmul(y, w)) + 1;
      return sum(y);
    });
    const Tensor w = eye(2).requires_grad_();
    const std::int64_t before = stats().launches;
    const Tensor total = f(tensor({1.0F, 1.0F}, {1, 2}), w);
    total.backward();
    const auto launches = static_cast<double>(stats().launches - before);
    expect_values(total, {2.0 * (layers + 1)}, 0);
    expect_close(w.grad(), full({2, 2}, layers * (layers + 1) / 2.0), 0);
    return launches / layers;
  };
  const double of_ten = launches_per_layer(10);
  on_small_stack([&] {
    for (const int layers : {100, 1000}) EXPECT_LE(launches_per_layer(layers), 1.25 * of_ten) << layers;
  });
}

INSTANTIATE_TEST_SUITE_P(Each, Process, all_modes(), ::testing::PrintToStringParamName());

void compile_and_evict(int kernels) {
  constexpr std::int64_t disk_limit = 1 << 20;
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);  // The system could otherwise round the heap up to a huge page at any time.
  const TemporaryFolder disk;
  setenv("WARMFUSE_CACHE_DIR", disk.path().c_str(), 1);
  setenv("WARMFUSE_DISK_CACHE_MB", "1", 1);
  set_core_cache_limit(64 << 10);
  const Tensor one = tensor({1.0F});
  int factor = 2;
  const auto churn = [&](int count) {
    for (const int end = factor + count; factor < end; ++factor) {
      EXPECT_EQ(times_constant(one, factor).item<float>(), static_cast<float>(factor));
    }
  };
  constexpr int warm_up = 500;
  churn(warm_up);
  const CoreCacheInfo before = core_cache_info();
  const std::int64_t mappings = mapping_count();
  const std::int64_t bytes = resident_bytes();

  churn(kernels - warm_up);
  EXPECT_EQ(stats().kernels_compiled, kernels);
  EXPECT_LE(core_cache_info().kernels, before.kernels + 1);
  EXPECT_LE(std::ssize(files_in(disk.path())) * 4096, 2 * disk_limit);
  if (is_sanitized) return;
  EXPECT_LE(mapping_count(), mappings + 16);
  // A kernel that stayed would hold pages, and even its name would be seen.
  EXPECT_LT(resident_bytes() - bytes, kernels * 32);
}

TEST(LongLife, TenThousandEvictedKernelsGiveTheirMemoryBack) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A fresh process, which has not read the settings yet.
  const auto in_child = [] {
    compile_and_evict(10'000);
    std::exit(HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
  };
  EXPECT_EXIT(in_child(), ::testing::ExitedWithCode(EXIT_SUCCESS), "");
}

TEST(LongLife, AChainOfAMillionEagerOpsIsDifferentiatedAndDestroyed) {
  // A sanitizer makes each op and each stack frame far dearer, so a shorter chain overflows a recursion as surely.
  constexpr int length = is_sanitized ? 100'000 : 1'000'000;
  const Tensor x = tensor({1.0}).requires_grad_();
  Tensor y = x;
  for (int i = 0; i < length; ++i) y = y + x;
  // Retaining leaves the whole chain to the destructor.
  y.backward({}, true);
  expect_values(y, {length + 1}, 0);
  expect_values(x.grad(), {length + 1}, 0);
  y = Tensor();
  EXPECT_EQ(stats().leases_live, 0);
}

}  // namespace
}  // namespace warmfuse::test
