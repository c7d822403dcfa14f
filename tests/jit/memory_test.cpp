#include "jit/memory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <set>
#include <thread>

#include "child_process.h"
#include "process_memory.h"
#include "warmfuse/error.h"

namespace warmfuse::exec {
namespace {

constexpr std::int64_t kb = 1024;
constexpr std::int64_t mb = 1024 * kb;

std::uintptr_t number_of(const std::byte* data) { return reinterpret_cast<std::uintptr_t>(data); }

Buffer filled(std::int64_t bytes, int value) {
  Buffer buffer(bytes);
  std::memset(buffer.data(), value, bytes);
  return buffer;
}

/// Makes and frees buffers of random sizes, and checks that none was written through another.
void churn(unsigned seed, int count, int max_log_size) {
  std::minstd_rand random(seed);
  std::vector<Buffer> live(16);
  for (int i = 0; i < count; ++i) {
    const std::size_t slot = random() % live.size();
    const std::string_view old(reinterpret_cast<const char*>(live[slot].data()), live[slot].size());
    ASSERT_TRUE(old == std::string(old.size(), static_cast<char>(slot)));
    const int log_size = 1 + static_cast<int>(random() % max_log_size);
    live[slot] = filled(static_cast<std::int64_t>(random() % (1U << log_size)), static_cast<int>(slot));
  }
}

std::int64_t page_faults() {
  rusage usage = {};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt;
}

/// For what holds only while blocks are pooled, which they are not under AddressSanitizer.
class Pooling : public ::testing::Test {
 protected:
  void SetUp() override {
    static_cast<void>(Buffer(1));
    if (memory_usage().idle == 0) GTEST_SKIP() << "the pool is off";
    release_idle_memory();
  }
};

TEST(Buffer, IsAlignedAndWastesAtMostAnEighth) {
  const std::int64_t before = memory_usage().in_use;
  for (std::int64_t bytes = 0; bytes < 100 * mb; bytes += 1 + bytes / 9) {
    const Buffer buffer(bytes);
    EXPECT_EQ(buffer.size(), bytes);
    EXPECT_EQ(number_of(buffer.data()) % 64, 0U);
    EXPECT_GE(memory_usage().in_use - before, bytes);
    EXPECT_LE(memory_usage().in_use - before, bytes + std::max<std::int64_t>(bytes / 8, 64));
  }
  EXPECT_EQ(memory_usage().in_use, before);
}

TEST(Buffer, MovesItsBlock) {
  const std::int64_t before = memory_usage().in_use;
  Buffer source(kb);
  const std::byte* data = source.data();
  Buffer target(mb);
  target = std::move(source);
  EXPECT_EQ(target.data(), data);
  EXPECT_EQ(target.size(), kb);
  EXPECT_EQ(memory_usage().in_use, before + kb);
}

TEST(Buffer, BlocksOfManyThreadsNeverOverlap) {
  const std::int64_t before = memory_usage().in_use;
  {
    const std::jthread first(churn, 1, 1000, 22);
    const std::jthread second(churn, 2, 5000, 18);
    for (int i = 0; i < 20; ++i) {
      churn(i, 50, 20);
      release_idle_memory();
    }
  }
  EXPECT_EQ(memory_usage().in_use, before);
}

TEST(Buffer, MayBeFreedAtThreadAndProcessExit) {
  EXPECT_TRUE(passes_in_child([] {
    static const Buffer until_exit = filled(mb, 1);
    const std::int64_t before = memory_usage().in_use;
    std::thread([] {
      thread_local const Buffer buffer = filled(kb, 1);
      thread_local Scratch scratch;
      scratch.reserve(mb);
    }).join();
    EXPECT_EQ(memory_usage().in_use, before);
  }));
}

TEST(Buffer, AnImpossibleSizeIsAnError) {
  for (const std::int64_t bytes : {std::int64_t{-1}, std::int64_t{1} << 62}) {
    EXPECT_THAT([&] { return Buffer(bytes); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr(std::to_string(bytes) + " bytes")));
  }
}

TEST_F(Pooling, AChildForkedAmidAllocationsCanAllocate) {
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) static_cast<void>(Buffer(kb));
  });
  for (int i = 0; i < 10; ++i) EXPECT_TRUE(passes_in_child([] { churn(1, 20, 20); }));
}

TEST_F(Pooling, ARefusalFreesIdleBlocksAndIsOtherwiseAnError) {
  EXPECT_TRUE(passes_in_child([] {
    allow_only(400 * mb);
    static_cast<void>(Buffer(256 * mb));
    const Buffer fits_alone(288 * mb);
    EXPECT_THAT([] { return Buffer(256 * mb); }, ::testing::ThrowsMessage<Error>(::testing::HasSubstr("268435456")));
    EXPECT_EQ(filled(mb, 7).data()[mb - 1], std::byte{7});
  }));
}

TEST_F(Pooling, ASteadyLoopFaultsNoPage) {
  if (is_sanitized) GTEST_SKIP() << "a sanitizer faults pages of its own";
  const auto step = [] {
    for (const std::int64_t bytes : {std::int64_t{100}, 20 * kb, 300 * kb, 5 * mb, 24 * mb}) {
      const Buffer first = filled(bytes, 1);
      const Buffer second = filled(bytes, 2);
    }
  };
  step();
  step();
  const std::int64_t before = page_faults();
  for (int i = 0; i < 10; ++i) step();
  // Not zero, as the kernel may move pages meanwhile. Fresh huge pages alone would take 290 faults.
  EXPECT_LT(page_faults() - before, 29);
}

TEST_F(Pooling, EverChangingSizesHoldMemoryFlat) {
  const std::int64_t base = memory_usage().in_use;
  const std::int64_t mapped = mapped_bytes();

  for (std::int64_t i = 0; i < 3000; ++i) {
    static_cast<void>(Buffer(i * i * 1000003 % (16 * mb)));
    ASSERT_LE(memory_usage().idle, base + 64 * mb);
    ASSERT_LE(mapped_bytes(), mapped + base + 256 * mb);
  }
}

TEST_F(Pooling, ReleasingIdleMemoryUnmapsIt) {
  static_cast<void>(Buffer(256 * mb));
  EXPECT_EQ(memory_usage().idle, 256 * mb);
  const std::int64_t mapped = mapped_bytes();
  release_idle_memory();
  EXPECT_EQ(memory_usage().idle, 0);
  EXPECT_LE(mapped_bytes(), mapped - 250 * mb);
}

TEST_F(Pooling, EqualBlocksStartInDifferentCacheSets) {
  for (const std::int64_t bytes : {64 * kb, 64 * mb}) {
    std::vector<Buffer> buffers;
    std::set<std::uintptr_t> offsets;
    for (int i = 0; i < 8; ++i) offsets.insert(number_of(buffers.emplace_back(bytes).data()) % 4096);
    EXPECT_EQ(offsets.size(), 8U);
  }
}

TEST(Scratch, OnlyGrowsAndKeepsNothingThatItOutgrew) {
  release_idle_memory();
  const std::int64_t before = memory_usage().in_use;
  Scratch scratch;
  for (const std::int64_t bytes : {kb, mb, 8 * mb}) {
    std::byte* data = scratch.reserve(bytes);
    EXPECT_EQ(number_of(data) % 64, 0U);
    std::memset(data, 1, bytes);
    EXPECT_EQ(scratch.reserve(bytes / 2), data);
    EXPECT_EQ(memory_usage().in_use, before + bytes);
  }
  scratch.release();
  EXPECT_EQ(memory_usage().in_use, before);
  EXPECT_EQ(memory_usage().idle, 0);
}

}  // namespace
}  // namespace warmfuse::exec
