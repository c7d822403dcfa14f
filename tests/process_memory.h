#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>

#include "temporary_folder.h"

// This process's memory, as the system counts it.
namespace warmfuse {

/// Under a sanitizer most of it is the sanitizer's own, and a failed allocation is fatal.
#ifdef WARMFUSE_SANITIZED
inline constexpr bool is_sanitized = true;
#else
inline constexpr bool is_sanitized = false;
#endif

inline std::int64_t mapping_count() { return std::ranges::count(read_bytes("/proc/self/maps"), '\n'); }

inline std::int64_t mapped_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

inline std::int64_t resident_bytes() {
  std::int64_t total_pages = 0;
  std::int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

/// Makes the system refuse to map more than `bytes` beyond what is mapped now.
inline void allow_only(std::int64_t bytes) {
  rlimit limit = {};
  getrlimit(RLIMIT_AS, &limit);
  limit.rlim_cur = std::min<rlim_t>(mapped_bytes() + bytes, limit.rlim_max);
  ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
}

}  // namespace warmfuse
