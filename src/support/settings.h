#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace warmfuse {

/// The WARMFUSE_* environment variables. An empty variable counts as unset.
struct Settings {
  /// WARMFUSE_CACHE_DIR, else $XDG_CACHE_HOME/warmfuse, else ~/.cache/warmfuse; empty when there is none.
  std::filesystem::path cache_dir;
  /// WARMFUSE_NUM_THREADS.
  std::optional<int> num_threads;
  /// WARMFUSE_CPU: "native", or the widest instruction set to use: "avx512", "avx2" or "baseline".
  std::string cpu = "native";
  /// WARMFUSE_CORE_CACHE_MB, in bytes.
  std::int64_t core_cache_bytes = std::int64_t{64} << 20;
  /// WARMFUSE_CHECK: run each new program against the oracle.
  bool check = false;
  /// WARMFUSE_VERIFY: run the verifier after each pass.
  bool verify = false;
  /// WARMFUSE_DISABLE_PASSES, split at commas.
  std::vector<std::string> disable_passes;
  /// WARMFUSE_LOG, split at commas: the topics to log.
  std::vector<std::string> log_topics;
};

/// Parses the environment. A malformed value is an Error that names the variable.
Settings read_settings();

/// The settings as they were at first use.
const Settings& settings();

}  // namespace warmfuse
