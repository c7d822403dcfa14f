// Processes that share a disk cache. Each is this program again, running some of the key tests.

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <string_view>
#include <thread>

#include "cache/disk_store.h"
#include "child_process.h"
#include "modes.h"
#include "temporary_folder.h"

constexpr const char* stop_variable = "STOP_WHILE_WRITING";

/// Takes the place of the C library's, so that a process can be caught with an entry written and not yet published.
extern "C" int rename(const char* from, const char* to) noexcept {
  static std::atomic<bool> stops = std::getenv(stop_variable) != nullptr;
  if (stops.exchange(false)) raise(SIGSTOP);
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

namespace warmfuse::test {
namespace {

namespace fs = std::filesystem;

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
  static constexpr const char* one_test = "*/Keys.ANewScalarGives*/CaptureAlways:*/Keys.ANewScalarGives*/Eager";
  static constexpr const char* threads_test = "FirstCall.*";
  /// Changes the new process before the program starts in it.
  using Preparation = std::function<void()>;

  struct Process {
    pid_t id = 0;
    int output = -1;
  };
  struct Run {
    std::int64_t compiled = -1;
    std::int64_t warnings = 0;
    std::string output;
  };

  /// Starts the tests that match `filter` in a new process.
  Process start(const std::string& filter, const Preparation& prepare = [] {}) const {
    std::array<int, 2> ends = {};
    EXPECT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    const pid_t child = start_child([&] {
      const int program = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
      dup2(ends[1], STDOUT_FILENO);
      dup2(ends[1], STDERR_FILENO);
      setenv("WARMFUSE_CACHE_DIR", cache().c_str(), 1);
      setenv("WARMFUSE_LOG", "cache,kernels", 1);
      for (const char* name : {"WARMFUSE_CPU", "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX", "GTEST_OUTPUT"})
        unsetenv(name);
      prepare();
      std::string name = "pitfalls_tests";
      std::string option = "--gtest_filter=" + filter;
      const std::array<char*, 3> arguments = {name.data(), option.data(), nullptr};
      if (!HasFailure()) fexecve(program, arguments.data(), environ);
      FAIL() << "cannot start the tests again";
    });
    close(ends[1]);
    return {.id = child, .output = ends[0]};
  }

  /// Expects its tests to pass.
  static Run finish(const Process& process) {
    Run result;
    std::array<char, 4096> part = {};
    for (ssize_t size = 0; (size = read(process.output, part.data(), part.size())) > 0;)
      result.output.append(part.data(), size);
    close(process.output);
    EXPECT_TRUE(succeeded(process.id)) << result.output;
    const std::size_t at = result.output.rfind(report_start);
    if (at != std::string::npos) result.compiled = std::stoll(result.output.substr(at + report_start.size()));
    result.warnings = occurrences(result.output, "warmfuse: warning: ");
    return result;
  }

  Run run(const std::string& filter, const Preparation& prepare = [] {}) const {
    return finish(start(filter, prepare));
  }
  Run run(const std::string& filter, const char* cpu) const {
    return run(filter, [&] { setenv("WARMFUSE_CPU", cpu, 1); });
  }

  /// Permissions do not stop root.
  static void leave_root() {
    constexpr uid_t nobody = 65534;
    ASSERT_TRUE(geteuid() != 0 || (setgid(nobody) == 0 && setuid(nobody) == 0));
  }

  void make_read_only() const {
    fs::create_directory(cache());
    for (const fs::path& entry : files_in(cache())) fs::permissions(entry, fs::perms{0444});
    fs::permissions(cache(), fs::perms{0555});
    fs::permissions(folder_.path(), fs::perms{0755});
  }
  void TearDown() override {
    std::error_code ignored;
    fs::permissions(cache(), fs::perms::owner_all, ignored);
  }

  fs::path cache() const { return folder_ / "cache"; }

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
  const fs::path entry = files_in(cache()).front();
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

TEST_F(DiskCache, AnEntryThatCannotBeLinkedIsRebuiltOnce) {
  ASSERT_GT(run(one_test).compiled, 0);
  const cache::DiskStore store(cache());
  store.store(store.list().front().key, "sound, but not machine code");
  EXPECT_EQ(run(one_test).compiled, 1);
  EXPECT_EQ(run(one_test).compiled, 0);
}

TEST_F(DiskCache, AFilledReadOnlyCacheHitsInSilence) {
  ASSERT_GT(run(one_test).compiled, 0);
  make_read_only();
  const Run known = run(one_test, leave_root);
  EXPECT_EQ(known.compiled, 0);
  EXPECT_EQ(known.warnings, 0) << known.output;
  const Run other = run(threads_test, leave_root);
  EXPECT_GT(other.compiled, 1);
  EXPECT_EQ(other.warnings, 1) << other.output;
}

TEST_F(DiskCache, AnEmptyReadOnlyCacheIsOneWarning) {
  make_read_only();
  const Run result = run(threads_test, leave_root);
  EXPECT_GT(result.compiled, 1);
  EXPECT_EQ(result.warnings, 1) << result.output;
}

TEST_F(DiskCache, NoHomeFolderIsAtMostOneWarning) {
  for (const char* home : {"", "/nonexistent"}) {
    const Run result = run(one_test, [&] {
      leave_root();
      unsetenv("WARMFUSE_CACHE_DIR");
      unsetenv("XDG_CACHE_HOME");
      setenv("HOME", home, 1);
    });
    EXPECT_GT(result.compiled, 0);
    EXPECT_EQ(result.warnings, *home != 0 ? 1 : 0) << result.output;
  }
}

TEST_F(DiskCache, AFullDiskIsOneWarningAndLeavesNothing) {
  fs::permissions(cache().parent_path(), fs::perms::all);
  const Run result = run(threads_test, [] {
    leave_root();
    limit_file_size(100);  // Room for an entry's header.
    // ThreadSanitizer maps a temporary file as it starts, if it can make one, and the limit would cut that short.
    setenv("TMPDIR", "/nonexistent", 1);
  });
  EXPECT_GT(result.compiled, 1);
  EXPECT_EQ(result.warnings, 1) << result.output;
  EXPECT_TRUE(files_in(cache()).empty());
}

TEST_F(DiskCache, AFolderThatOthersCanWriteIsNotLoadedFrom) {
  const std::int64_t kernels = run(one_test).compiled;
  fs::permissions(cache(), fs::perms::others_write, fs::perm_options::add);
  const Run result = run(one_test);
  EXPECT_EQ(result.compiled, kernels);
  EXPECT_EQ(result.warnings, 1) << result.output;
}

TEST_F(DiskCache, ASizeOfZeroTurnsItOff) {
  const auto off = [] { setenv("WARMFUSE_DISK_CACHE_MB", "0", 1); };
  EXPECT_GT(run(one_test, off).compiled, 0);
  EXPECT_FALSE(fs::exists(cache()));
}

TEST_F(DiskCache, SixteenProcessesOutliveAKilledWriterAFrozenOneAndClearing) {
  std::vector<Process> writers;
  for (int i = 0; i < 2; ++i) {
    writers.push_back(start(one_test, [] { setenv(stop_variable, "1", 1); }));
    int status = 0;
    ASSERT_EQ(waitpid(writers.back().id, &status, WUNTRACED), writers.back().id);
    ASSERT_TRUE(WIFSTOPPED(status));
  }
  EXPECT_GE(files_in(cache()).size(), 2U);
  std::vector<Process> others(14);
  for (Process& process : others) process = start(one_test);
  kill(writers[0].id, SIGKILL);

  {
    // Both the command's way and a user's.
    const std::jthread clearer([&](const std::stop_token& stop) {
      for (std::error_code ignored; !stop.stop_requested();) {
        cache::DiskStore::remove(cache::DiskStore(cache()).list());
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
        fs::remove_all(cache(), ignored);
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    });
    // Whatever the frozen writer holds, it holds until these are done.
    for (const Process& process : others) EXPECT_EQ(finish(process).warnings, 0);
  }
  EXPECT_FALSE(succeeded(writers[0].id));
  close(writers[0].output);
  kill(writers[1].id, SIGCONT);
  EXPECT_EQ(finish(writers[1]).warnings, 0);
  run(one_test);
  EXPECT_EQ(run(one_test).compiled, 0);
}

TEST_F(DiskCache, ThreadsThatStartAProcessTogetherCompileEachKernelOnce) {
  const Run result = run(threads_test);
  const cache::DiskStore store(cache());
  EXPECT_GT(result.compiled, 1);
  EXPECT_EQ(result.compiled, std::ssize(store.list()));
  for (const auto& entry : store.list()) {
    EXPECT_EQ(occurrences(result.output, "compiled " + store.inspect(entry).name), 1) << result.output;
  }
}

}  // namespace
}  // namespace warmfuse::test
