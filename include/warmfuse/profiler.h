#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "warmfuse/detail/opaque.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// The options of a `Profiler`.
struct ProfilerOptions {
  /// The file takes no more than this; later events are dropped, with one warning. 0 means WARMFUSE_TRACE_MB.
  std::int64_t max_bytes = 0;
};

/// Writes what all threads do, until the end of the scope, to a Chrome trace that Perfetto and `warmfuse profile`
/// read. It works beside WARMFUSE_TRACE and other profilers.
///
///     {
///       wf::Profiler profiler("steps.json");
///       for (int i = 0; i < 10; ++i) step(x, y);
///     }
class Profiler {
 public:
  /// Throws if the file cannot be written.
  [[nodiscard]] explicit Profiler(const std::filesystem::path& path, const ProfilerOptions& options = {});
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  /// Waits for the GPU and finishes the file, as the end of the scope would.
  void stop();
  /// The given path, unless this is a rank other than 0 or another writer has that file.
  const std::filesystem::path& path() const { return path_; }

 private:
  std::unique_ptr<trace::Session> session_;
  std::filesystem::path path_;
};

/// Shows its scope in traces, under a name of yours. Inside a compiled function it covers only the recording of ops,
/// which run later.
///
///     wf::TraceSpan span("load batch");
///     span.set("file", name).set("rows", rows);
class TraceSpan {
 public:
  [[nodiscard]] explicit TraceSpan(std::string_view name);
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;
  ~TraceSpan();

  /// Adds a text or a number to the span.
  TraceSpan& set(std::string_view key, std::string_view text);
  TraceSpan& set(std::string_view key, double number);
  template <std::integral T>
  TraceSpan& set(std::string_view key, T number) {
    return set_integer(key, static_cast<std::int64_t>(number));
  }

 private:
  TraceSpan& set_integer(std::string_view key, std::int64_t number);

  std::unique_ptr<trace::Span> span_;
};

}  // namespace warmfuse

#pragma GCC visibility pop
