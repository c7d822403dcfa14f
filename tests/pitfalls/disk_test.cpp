// Processes that share a disk cache. Each is this program again, running some of the key tests.

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <string_view>

#include "child_process.h"
#include "modes.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

constexpr std::string_view report_start = "kernels compiled: ";

/// Ends each run of this program with the line that a parent looks for.
class Report : public ::testing::Environment {
  void TearDown() override { std::cout << report_start << stats().kernels_compiled << '\n'; }
};
[[maybe_unused]] const auto* const registered = ::testing::AddGlobalTestEnvironment(new Report);

std::int64_t occurrences(std::string_view text, std::string_view part) {
  std::int64_t count = 0;
  for (std::size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

class DiskCache : public ::testing::Test {
 protected:
  static constexpr const char* one_test = "*/Keys.ANewScalarGives*/CaptureAlways";

  struct Run {
    std::int64_t compiled = -1;
    std::string output;
  };

  /// Runs the tests that match `filter` in a new process, and expects them to pass.
  Run run(const std::string& filter, const char* cpu = "native") const {
    const std::filesystem::path log = folder_ / "output";
    const std::string option = "--gtest_filter=" + filter;
    const bool passed = passes_in_child([&] {
      const int file = open(log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, S_IRUSR | S_IWUSR);
      dup2(file, STDOUT_FILENO);
      dup2(file, STDERR_FILENO);
      setenv("WARMFUSE_CACHE_DIR", cache().c_str(), 1);
      setenv("WARMFUSE_CPU", cpu, 1);
      setenv("WARMFUSE_LOG", "cache", 1);
      unsetenv("GTEST_TOTAL_SHARDS");
      unsetenv("GTEST_SHARD_INDEX");
      execl("/proc/self/exe", "pitfalls_tests", option.c_str(), nullptr);
      FAIL() << "cannot start the tests again";
    });
    Run result = {.output = read_bytes(log)};
    EXPECT_TRUE(passed) << result.output;
    const std::size_t at = result.output.rfind(report_start);
    if (at != std::string::npos) result.compiled = std::stoll(result.output.substr(at + report_start.size()));
    return result;
  }

  std::filesystem::path cache() const { return folder_ / "cache"; }

 private:
  TemporaryFolder folder_;
};

TEST_F(DiskCache, ASecondProcessCompilesNothingAndConfusesNoKeys) {
  EXPECT_GT(run("*/Keys.*-*Reversed").compiled, 0);
  EXPECT_EQ(run("*/Keys.*").compiled, 0);
}

TEST_F(DiskCache, EachInstructionSetHasEntriesOfItsOwn) {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2")) GTEST_SKIP() << "this processor has one instruction set to offer";
  EXPECT_GT(run(one_test, "native").compiled, 0);
  const std::int64_t for_avx2 = run(one_test, "avx2").compiled;
  // Without AVX-512, the two may be one target.
  EXPECT_GE(for_avx2, __builtin_cpu_supports("avx512f") ? 1 : 0);
  EXPECT_GT(run(one_test, "baseline").compiled, 0);
  for (const char* cpu : {"native", "avx2", "baseline"}) EXPECT_EQ(run(one_test, cpu).compiled, 0) << cpu;
#else
  GTEST_SKIP() << "this processor has one instruction set to offer";
#endif
}

TEST_F(DiskCache, ADamagedEntryIsRebuiltOnce) {
  ASSERT_GT(run(one_test).compiled, 0);
  const std::filesystem::path entry = files_in(cache()).front();
  const std::string whole = read_bytes(entry);
  std::string flipped = whole;
  flipped[flipped.size() / 2] ^= 1;

  for (const std::string& damaged : {std::string(), whole.substr(0, whole.size() / 2), flipped}) {
    write_bytes(entry, damaged);
    const Run rebuilding = run(one_test);
    EXPECT_EQ(rebuilding.compiled, 1);
    EXPECT_EQ(occurrences(rebuilding.output, entry.filename().string()), 1) << rebuilding.output;
    EXPECT_EQ(run(one_test).compiled, 0);
  }
}

}  // namespace
}  // namespace warmfuse::test
