#include "support/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <span>
#include <utility>

#include "support/error.h"
#include "support/launch.h"
#include "support/text.h"

namespace warmfuse {
namespace {

constexpr std::int64_t max_threads = 4096;
constexpr std::int64_t max_megabytes = std::int64_t{1} << 30;
constexpr std::int64_t max_int = std::numeric_limits<int>::max();
constexpr std::array<std::string_view, 6> cpu_names = {"native",   "avx512",       "avx2",
                                                       "baseline", "emulate-bf16", "emulate-amx"};
constexpr std::array<std::string_view, 2> guarded_end_names = {"start", "end"};

std::optional<std::int64_t> read_integer(const char* name, std::int64_t low, std::int64_t high) {
  const std::string_view text = read_variable(name);
  if (text.empty()) return std::nullopt;
  const std::optional<std::int64_t> value = parse_integer(text, low, high);
  if (!value) fail("{}: expected a whole number from {} to {}, got '{}'", name, low, high, excerpt(text));
  return value;
}

// Each of these leaves the default in `value` if its variable is unset.

void read_megabytes(const char* name, std::int64_t low, std::int64_t& value) {
  if (const auto megabytes = read_integer(name, low, max_megabytes)) value = *megabytes << 20;
}

void read_flag(const char* name, bool& value) {
  const std::string_view text = read_variable(name);
  if (text.empty()) return;
  if (text != "0" && text != "1") fail("{}: expected 0 or 1, got '{}'", name, excerpt(text));
  value = text == "1";
}

/// Absolute, since the process may change its directory later.
std::filesystem::path read_path(const char* name) {
  const std::filesystem::path path = read_variable(name);
  std::error_code error;
  std::filesystem::path absolute = std::filesystem::absolute(path, error);
  return error ? path : absolute;
}

std::vector<std::string> read_list(const char* name) {
  constexpr std::string_view separators = ", ";
  const std::string_view text = read_variable(name);
  std::vector<std::string> items;
  for (std::size_t start = text.find_first_not_of(separators); start != std::string_view::npos;) {
    const std::size_t end = text.find_first_of(separators, start);
    items.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return items;
}

std::optional<std::size_t> position(std::string_view value, std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, value);
  return found == choices.end() ? std::nullopt : std::optional<std::size_t>(found - choices.begin());
}

std::string listed(std::span<const std::string_view> choices) { return fmt::to_string(fmt::join(choices, ", ")); }

std::optional<std::size_t> read_choice(const char* name, std::span<const std::string_view> choices) {
  const std::string_view text = read_variable(name);
  const std::optional<std::size_t> choice = position(text, choices);
  if (!choice && !text.empty()) fail("{}: expected one of {}, got '{}'", name, listed(choices), excerpt(text));
  return choice;
}

/// Items are `level`, `topic` and `topic=level`. What is said of one topic goes before what is said of all.
LogSettings read_log() {
  LogLevel general = LogLevel::Warning;
  std::array<std::optional<LogLevel>, topic_names.size()> own = {};
  for (const std::string& item : read_list("WARMFUSE_LOG")) {
    const std::size_t equals = item.find('=');
    std::string topic_name = item.substr(0, equals);
    std::string level_name = equals == std::string::npos ? "info" : item.substr(equals + 1);
    if (position(item, log_level_names)) level_name = std::exchange(topic_name, "all");
    const auto topic = position(topic_name, topic_names);
    const auto level = position(level_name, log_level_names);
    if (!level || (!topic && topic_name != "all")) {
      fail("WARMFUSE_LOG: expected a level ({}), a topic ({}, all) or topic=level, got '{}'", listed(log_level_names),
           listed(topic_names), excerpt(item));
    }
    if (topic) {
      own[*topic] = static_cast<LogLevel>(*level);
    } else {
      general = static_cast<LogLevel>(*level);
    }
  }
  LogSettings result = {.warnings = general >= LogLevel::Warning};
  std::ranges::transform(own, result.topics.begin(), [&](const auto& level) { return level.value_or(general); });
  return result;
}

int read_device() {
  const std::string_view text = read_variable("WARMFUSE_DEVICE");
  try {
    return text.empty() ? -1 : Device(text).index();
  } catch (const Error&) {
    fail("WARMFUSE_DEVICE: expected cpu, cuda or cuda:N, got '{}'", excerpt(text));
  }
}

void read_job(Settings& result) {
  const Launch launch = read_launch();
  result.rank = launch.rank;
  result.ranks = launch.ranks;
  result.local_ranks = launch.local_ranks;
  result.local_rank = launch.local_rank;
  result.bound_by_default = is_bound_by_default();
  if (const auto seconds = read_integer("WARMFUSE_TIMEOUT_S", 1, max_int))
    result.timeout_seconds = static_cast<int>(*seconds);
}

std::filesystem::path read_cache_dir() {
  if (const std::string_view folder = read_variable("WARMFUSE_CACHE_DIR"); !folder.empty()) return folder;
  // The XDG specification says to ignore a relative path.
  if (const std::filesystem::path base = read_variable("XDG_CACHE_HOME"); base.is_absolute()) return base / "warmfuse";
  if (const std::filesystem::path home = read_variable("HOME"); home.is_absolute()) return home / ".cache" / "warmfuse";
  return {};
}

}  // namespace

std::string_view chosen_mpi_library() { return read_variable("WARMFUSE_MPI_LIBRARY"); }

Settings read_settings() {
  Settings result;
  result.cache_dir = read_cache_dir();
  if (const auto threads = read_integer("WARMFUSE_NUM_THREADS", 1, max_threads)) {
    result.num_threads = static_cast<int>(*threads);
  }
  if (const auto cpu = read_choice("WARMFUSE_CPU", cpu_names)) result.cpu = cpu_names[*cpu];
  read_megabytes("WARMFUSE_DISK_CACHE_MB", 0, result.disk_cache_bytes);
  read_megabytes("WARMFUSE_CORE_CACHE_MB", 0, result.core_cache_bytes);
  read_megabytes("WARMFUSE_PACKED_WEIGHTS_MB", 0, result.packed_weights_bytes);
  read_flag("WARMFUSE_FLUSH_SUBNORMALS", result.flush_subnormals);
  read_flag("WARMFUSE_CHECK", result.check);
  read_flag("WARMFUSE_VERIFY", result.verify);
  if (const auto end = read_choice("WARMFUSE_GUARD_PAGES", guarded_end_names))
    result.guard_pages = static_cast<GuardedEnd>(*end);
  result.disable_passes = read_list("WARMFUSE_DISABLE_PASSES");

  result.log = read_log();
  result.trace_file = read_path("WARMFUSE_TRACE");
  result.dump_dir = read_path("WARMFUSE_DUMP");
  read_megabytes("WARMFUSE_TRACE_MB", 1, result.trace_bytes);
  result.perf_map = !read_variable("PERF_BUILDID_DIR").empty();  // perf sets this for the command that it runs.
  read_flag("WARMFUSE_PERF_MAP", result.perf_map);
  read_job(result);

  result.device = read_device();
  read_flag("WARMFUSE_CUDA_TUNING", result.cuda_tuning);
  read_flag("WARMFUSE_CUDA_GRAPHS", result.cuda_graphs);
  read_flag("WARMFUSE_CUDA_TF32", result.cuda_tf32);
  read_flag("WARMFUSE_CUDA_EPILOGUES", result.cuda_epilogues);
  read_flag("WARMFUSE_CUDA_TENSOR_CORES", result.cuda_tensor_cores);
  read_flag("WARMFUSE_CUDA_SYNC", result.cuda_sync);
  return result;
}

const Settings& settings() {
  // Never destroyed: the destructors of users' statics may still run ops.
  static const Settings* const instance = new Settings(read_settings());
  return *instance;
}

}  // namespace warmfuse
