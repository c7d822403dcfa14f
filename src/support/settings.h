#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "support/log.h"

namespace warmfuse {

/// What WARMFUSE_LOG asks for.
struct LogSettings {
  bool warnings = true;
  std::array<LogLevel, topic_names.size()> topics = {};
};

/// Which end of a block of memory lies against a page that nothing may touch.
enum class GuardedEnd : std::uint8_t { Start, End };

/// The WARMFUSE_* environment variables. An empty variable counts as unset.
struct Settings {
  /// WARMFUSE_CACHE_DIR, else $XDG_CACHE_HOME/warmfuse, else ~/.cache/warmfuse; empty when there is none.
  std::filesystem::path cache_dir;
  /// WARMFUSE_DISK_CACHE_MB, in bytes.
  std::int64_t disk_cache_bytes = std::int64_t{256} << 20;
  /// WARMFUSE_NUM_THREADS.
  std::optional<int> num_threads;
  /// WARMFUSE_CPU: "native", or the widest instruction set to use: "avx512", "avx2" or "baseline".
  std::string cpu = "native";
  /// WARMFUSE_FLUSH_SUBNORMALS: cores on the CPU treat subnormal numbers as zero.
  bool flush_subnormals = false;
  /// WARMFUSE_CORE_CACHE_MB, in bytes.
  std::int64_t core_cache_bytes = std::int64_t{64} << 20;
  /// WARMFUSE_PACKED_WEIGHTS_MB, in bytes.
  std::int64_t packed_weights_bytes = std::int64_t{256} << 20;
  /// WARMFUSE_CHECK: run each new program against the oracle.
  bool check = false;
  /// WARMFUSE_VERIFY: run the verifier after each pass.
  bool verify = false;
  /// WARMFUSE_GUARD_PAGES: cores on the CPU run between guard pages.
  std::optional<GuardedEnd> guard_pages;
  /// WARMFUSE_DISABLE_PASSES, split at commas.
  std::vector<std::string> disable_passes;

  LogSettings log;
  /// WARMFUSE_TRACE and WARMFUSE_DUMP, as absolute paths; empty when unset.
  std::filesystem::path trace_file;
  std::filesystem::path dump_dir;
  /// WARMFUSE_TRACE_MB, in bytes.
  std::int64_t trace_bytes = std::int64_t{256} << 20;
  /// WARMFUSE_PERF_MAP: tell perf the kernels' names. On by default in a process that perf has started.
  bool perf_map = false;
  /// This process's rank, if a launcher such as mpirun, srun or torchrun has given it one.
  std::optional<int> rank;
  /// How many processes it has started, how many of them on this host, and which of those this one is.
  int ranks = 1;
  int local_ranks = 1;
  int local_rank = 0;
  /// Whether mpirun has bound the process to processors without being asked to.
  bool bound_by_default = false;
  /// WARMFUSE_TIMEOUT_S: how long a rank waits for the others.
  int timeout_seconds = 600;

  /// WARMFUSE_DEVICE: the default device. -1 is the CPU, and the others are CUDA's ordinals.
  int device = -1;
  /// WARMFUSE_CUDA_GRAPHS.
  bool cuda_graphs = true;
  /// WARMFUSE_CUDA_TUNING.
  bool cuda_tuning = true;
  /// WARMFUSE_CUDA_TF32.
  bool cuda_tf32 = false;
  /// WARMFUSE_CUDA_EPILOGUES: use cuBLASLt's own epilogues.
  bool cuda_epilogues = true;
  /// WARMFUSE_CUDA_TENSOR_CORES: off gives attention's plain-FMA twin.
  bool cuda_tensor_cores = true;
  /// WARMFUSE_CUDA_SYNC: synchronise after each launch, and give each buffer an allocation of its own.
  bool cuda_sync = false;
};

/// Parses the environment. A malformed value is an Error that names the variable.
Settings read_settings();

/// The settings as they were at first use.
const Settings& settings();

}  // namespace warmfuse
