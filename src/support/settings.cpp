#include "support/settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <span>

#include "support/error.h"
#include "support/log.h"

namespace warmfuse {
namespace {

constexpr std::int64_t max_threads = 4096;
constexpr std::int64_t max_megabytes = std::int64_t{1} << 30;
constexpr std::array<std::string_view, 4> cpu_names = {"native", "avx512", "avx2", "baseline"};

std::string_view read_text(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<std::int64_t> read_integer(const char* name, std::int64_t low, std::int64_t high) {
  const std::string_view text = read_text(name);
  if (text.empty()) return std::nullopt;
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < low || value > high) {
    fail("{}: expected a whole number from {} to {}, got '{}'", name, low, high, text);
  }
  return value;
}

bool read_flag(const char* name) {
  const std::string_view text = read_text(name);
  if (text.empty() || text == "0") return false;
  if (text != "1") fail("{}: expected 0 or 1, got '{}'", name, text);
  return true;
}

std::vector<std::string> read_list(const char* name) {
  constexpr std::string_view separators = ", ";
  const std::string_view text = read_text(name);
  std::vector<std::string> items;
  for (std::size_t start = text.find_first_not_of(separators); start != std::string_view::npos;) {
    const std::size_t end = text.find_first_of(separators, start);
    items.emplace_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return items;
}

void check_choice(const char* name, std::string_view value, std::span<const std::string_view> choices) {
  if (std::ranges::find(choices, value) == choices.end()) {
    fail("{}: expected one of {}, got '{}'", name, fmt::to_string(fmt::join(choices, ", ")), value);
  }
}

std::filesystem::path read_cache_dir() {
  if (const std::string_view folder = read_text("WARMFUSE_CACHE_DIR"); !folder.empty()) return folder;
  // The XDG specification says to ignore a relative path.
  if (const std::filesystem::path base = read_text("XDG_CACHE_HOME"); base.is_absolute()) return base / "warmfuse";
  if (const std::filesystem::path home = read_text("HOME"); home.is_absolute()) return home / ".cache" / "warmfuse";
  return {};
}

}  // namespace

Settings read_settings() {
  Settings result;
  result.cache_dir = read_cache_dir();
  if (const auto threads = read_integer("WARMFUSE_NUM_THREADS", 1, max_threads)) {
    result.num_threads = static_cast<int>(*threads);
  }
  if (const std::string_view cpu = read_text("WARMFUSE_CPU"); !cpu.empty()) {
    check_choice("WARMFUSE_CPU", cpu, cpu_names);
    result.cpu = cpu;
  }
  if (const auto megabytes = read_integer("WARMFUSE_CORE_CACHE_MB", 0, max_megabytes)) {
    result.core_cache_bytes = *megabytes << 20;
  }
  result.check = read_flag("WARMFUSE_CHECK");
  result.verify = read_flag("WARMFUSE_VERIFY");
  result.disable_passes = read_list("WARMFUSE_DISABLE_PASSES");
  result.log_topics = read_list("WARMFUSE_LOG");

  std::vector<std::string_view> topics(topic_names.begin(), topic_names.end());
  topics.emplace_back("all");
  for (const std::string& topic : result.log_topics) check_choice("WARMFUSE_LOG", topic, topics);
  return result;
}

const Settings& settings() {
  // Never destroyed: the destructors of users' statics may still run ops.
  static const Settings* const instance = new Settings(read_settings());
  return *instance;
}

}  // namespace warmfuse
