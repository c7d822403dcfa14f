#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "support/file.h"
#include "support/trace.h"

namespace warmfuse::trace {

/// A Chrome trace on its way to the disk. It holds one small buffer of events, and the file is whole JSON after each
/// write, so a process that is killed leaves a trace of all but its last moments. Not thread-safe.
class TraceFile {
 public:
  /// With `beside`, or if another writer holds `path`, the name gets this process's id. Throws a std::system_error.
  TraceFile(const std::filesystem::path& path, std::int64_t limit_bytes, bool beside);

  const std::filesystem::path& path() const { return path_; }
  /// False once it has reached its limit, failed or finished.
  bool is_open() const { return file_.has_value() && !ended_; }

  /// Whether `track` is new to this file, and so needs a name.
  bool introduce(Track track) { return tracks_.insert(track).second; }
  /// Whether a counter has another value than when it was last asked.
  bool changes(std::string_view counter, std::int64_t value);
  /// Adds one JSON object.
  void add(std::string_view event, Time time);
  void finish();
  /// Closes it unwritten, as a forked child does with its parent's.
  void abandon() { file_.reset(); }

  /// Why it closed early, if it did and nobody has asked yet.
  std::string take_trouble() { return std::exchange(trouble_, {}); }

 private:
  bool claim(const std::filesystem::path& path);
  void write(std::string_view ending);

  std::filesystem::path path_;
  std::optional<File> file_;
  bool ended_ = false;  ///< It takes no more events, and keeps its lock so that nobody starts the file afresh.
  std::int64_t limit_;
  std::int64_t written_ = 0;  ///< Up to the ending, which the next write replaces.
  Time written_at_ = 0;
  std::string buffer_;
  std::unordered_set<Track> tracks_;
  std::map<std::string, std::int64_t, std::less<>> counters_;
  std::string trouble_;
};

}  // namespace warmfuse::trace
