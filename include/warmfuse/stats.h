#pragma once

#include <cstdint>
#include <string>

#pragma GCC visibility push(default)

namespace warmfuse {

/// What a compiled function, or the whole process, has done so far.
struct Stats {
  /// Calls of compiled functions.
  std::int64_t calls = 0;
  /// Calls that skipped the body (`Capture::Once`).
  std::int64_t replays = 0;
  /// Programs whose core was in the cache.
  std::int64_t hits = 0;
  /// Programs whose core had to be built.
  std::int64_t misses = 0;
  /// Backward nodes' programs whose core was in the cache.
  std::int64_t backward_hits = 0;
  /// Backward nodes' programs whose core had to be built.
  std::int64_t backward_misses = 0;
  /// Kernels compiled to machine code.
  std::int64_t kernels_compiled = 0;
  /// Kernels read from the disk cache instead.
  std::int64_t kernels_loaded = 0;
  /// Instructions run. A GPU may take several kernels for one, or one for several.
  std::int64_t launches = 0;
  /// Those of them that were matmuls.
  std::int64_t matmul_launches = 0;
  /// Leases of saved values that are held now.
  std::int64_t leases_live = 0;
  /// The most that were held at one time.
  std::int64_t leases_peak = 0;
  /// The bytes in the leases held now.
  std::int64_t saved_bytes = 0;
  /// The most planned working memory that one program needed. The threads' scratch memory comes on top.
  std::int64_t workspace_bytes = 0;
  /// The time that misses took.
  double build_ms = 0;
  /// What set the latest miss apart from the nearest program seen before.
  std::string last_miss;
};

/// The totals of the process, eager ops included.
Stats stats();

/// The in-memory cache of cores, which all functions and threads share.
struct CoreCacheInfo {
  std::int64_t cores = 0;        ///< The cores that it holds.
  std::int64_t bytes = 0;        ///< Their size.
  std::int64_t limit_bytes = 0;  ///< Its bound.
  std::int64_t evictions = 0;    ///< The cores that it has dropped to stay within that.
  std::int64_t kernels = 0;      ///< Kernels whose machine code is in memory.
};
/// The present state of that cache.
CoreCacheInfo core_cache_info();
/// Bounds the cache, evicting the least recently used cores. A core lives on while a backward node needs it.
void set_core_cache_limit(std::int64_t bytes);
/// Evicts every core and returns idle memory to the system. The disk cache stays.
void clear_core_cache();

}  // namespace warmfuse

#pragma GCC visibility pop
