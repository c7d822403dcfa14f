// The other tests pass under WARMFUSE_GUARD_PAGES. These show that they would not if a kernel strayed.

#include <gtest/gtest.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "ir/builder.h"
#include "jit/core.h"
#include "jit/guarded_block.h"
#include "jit/memory.h"

namespace warmfuse::exec {
namespace {

constexpr std::int64_t guarded_length = 13;

void guard(const char* guarded_end) {
  setenv("WARMFUSE_GUARD_PAGES", guarded_end, 1);
  unsetenv("WARMFUSE_VERIFY");  // It would refuse a slice that is out of range.
  std::signal(SIGSEGV, SIG_DFL);
}

/// Doubles `guarded_length` elements of an input or a temporary, from `first` on, and exits with the last result.
[[noreturn]] void double_from(const char* guarded_end, bool of_temporary, std::int64_t first) {
  guard(guarded_end);
  ir::Builder builder;
  ir::Value x = builder.input(DType::Int32, {guarded_length + 1}, {1});
  if (of_temporary) x = cumsum(x, 0);
  x = slice(x, 0, first, guarded_length);
  builder.program.outputs = {(x + x).id};

  std::array<std::int32_t, 3 * guarded_length> memory = {};
  memory.fill(1);
  std::array<std::int32_t, guarded_length> result = {};
  std::array<Address, first_input_slot + 2> frame = {0, 0, 0, address_of(&memory[guarded_length]), address_of(&result)};
  Core(builder.program, {}, {}).run(frame, {});
  std::_Exit(result.back());
}

/// Adds 7 at an unchecked `index` of a result, and exits with the sum of the first and last elements.
[[noreturn]] void add_at(const char* guarded_end, std::int64_t index) {
  guard(guarded_end);
  ir::Builder builder;
  const ir::Value base = builder.constant(0, DType::Int32, {guarded_length});
  const ir::Value indices = builder.input(DType::Int64, {1}, {1});
  builder.program.outputs = {scatter_add(base, indices, builder.constant(7, DType::Int32, {1}), 0).id};

  std::array<std::int32_t, 3 * guarded_length> memory = {};
  std::int32_t* const result = &memory[guarded_length];
  std::array<Address, first_input_slot + 2> frame = {0, 0, 0, address_of(&index), address_of(result)};
  Core(builder.program, {}, {}).run(frame, {});
  std::_Exit(result[0] + result[guarded_length - 1]);
}

class GuardPages : public ::testing::TestWithParam<bool> {
  // Each child is a fresh process, which has not read the settings yet.
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_P(GuardPages, AKernelThatReadsOneElementTooFarCrashes) {
  const bool temporary = GetParam();
  EXPECT_EXIT(double_from("end", temporary, 1), ::testing::ExitedWithCode(temporary ? 28 : 2), "");
  EXPECT_EXIT(double_from("end", temporary, 2), ::testing::KilledBySignal(SIGSEGV), "");
  EXPECT_EXIT(double_from("start", temporary, 0), ::testing::ExitedWithCode(temporary ? 26 : 2), "");
  EXPECT_EXIT(double_from("start", temporary, -1), ::testing::KilledBySignal(SIGSEGV), "");
}

INSTANTIATE_TEST_SUITE_P(Of, GuardPages, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "Temporary" : "Input"; });

TEST(GuardedResult, AKernelThatWritesOneElementTooFarCrashes) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(add_at("end", guarded_length - 1), ::testing::ExitedWithCode(7), "");
  EXPECT_EXIT(add_at("end", guarded_length), ::testing::KilledBySignal(SIGSEGV), "");
  EXPECT_EXIT(add_at("start", 0), ::testing::ExitedWithCode(7), "");
  EXPECT_EXIT(add_at("start", -1), ::testing::KilledBySignal(SIGSEGV), "");
}

TEST(GuardedScratch, EndsWhereItsLatestUserAsked) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto write_at = [](std::int64_t offset) {
    guard("end");
    Scratch scratch;
    scratch.reserve(1024);
    *static_cast<volatile std::byte*>(scratch.reserve(128) + offset) = std::byte{0};
    std::_Exit(0);
  };
  EXPECT_EXIT(write_at(127), ::testing::ExitedWithCode(0), "");
  EXPECT_EXIT(write_at(128), ::testing::KilledBySignal(SIGSEGV), "");
}

TEST(GuardedBlock, StartsAsNanAndRefusesWritesOnceReadOnly) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const GuardedBlock block(12, GuardedEnd::End);
  EXPECT_EQ(block.data()[0] & block.data()[11], std::byte{0xFF});
  block.make_read_only();
  const auto write = [&] {
    std::signal(SIGSEGV, SIG_DFL);
    *static_cast<volatile std::byte*>(block.data()) = std::byte{0};
  };
  EXPECT_EXIT(write(), ::testing::KilledBySignal(SIGSEGV), "");
}

}  // namespace
}  // namespace warmfuse::exec
