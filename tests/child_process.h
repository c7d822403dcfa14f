#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>

namespace warmfuse {

/// Forks a process that runs `body`, in which GoogleTest's assertions work, and then exits in the ordinary way.
inline pid_t start_child(const std::function<void()>& body) noexcept {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(300);  // A deadlock fails the test, and leaves no process behind.
  body();
  std::exit(::testing::Test::HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);
}

/// Waits for `child`, and tells whether it ended with all its assertions met.
inline bool succeeded(pid_t child) {
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SUCCESS;
}

inline bool passes_in_child(const std::function<void()>& body) { return succeeded(start_child(body)); }

/// Makes writes past `bytes` of any file fail, as on a full disk, for the rest of this process.
inline void limit_file_size(rlim_t bytes) {
  const rlimit limit = {.rlim_cur = bytes, .rlim_max = bytes};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

}  // namespace warmfuse
