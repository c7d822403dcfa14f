// The other tests pass under WARMFUSE_GUARD_PAGES. These show that they would not if a kernel strayed.

#include <gtest/gtest.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "ir/builder.h"
#include "jit/core.h"
#include "jit/guarded_block.h"

namespace warmfuse::exec {
namespace {

constexpr std::int64_t guarded_length = 13;

/// Doubles `guarded_length` elements of an input or a temporary, from `first` on, and exits with the last result.
[[noreturn]] void double_from(const char* guarded_end, bool of_temporary, std::int64_t first) {
  setenv("WARMFUSE_GUARD_PAGES", guarded_end, 1);
  unsetenv("WARMFUSE_VERIFY");  // It would refuse the slice.
  std::signal(SIGSEGV, SIG_DFL);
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
