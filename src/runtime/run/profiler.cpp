#include "warmfuse/profiler.h"

#include "support/error.h"
#include "support/settings.h"
#include "support/trace.h"

namespace warmfuse {

Profiler::Profiler(const std::filesystem::path& path, const ProfilerOptions& options) {
  if (options.max_bytes < 0) fail("Profiler: max_bytes cannot be {}", options.max_bytes);
  const std::int64_t limit = options.max_bytes > 0 ? options.max_bytes : settings().trace_bytes;
  session_ = std::make_unique<trace::Session>("Profiler", path.string(), limit);
  path_ = session_->path();
}

Profiler::~Profiler() = default;

void Profiler::stop() { session_.reset(); }

TraceSpan::TraceSpan(std::string_view name) {
  if (trace::enabled()) span_ = std::make_unique<trace::Span>(trace::Category::User, name);
  if (span_ && !*span_) span_.reset();  // Another thread has just stopped the trace.
}

TraceSpan::~TraceSpan() = default;

TraceSpan& TraceSpan::set(std::string_view key, std::string_view text) {
  if (span_) span_->args().add(key, text);
  return *this;
}

TraceSpan& TraceSpan::set(std::string_view key, double number) {
  if (span_) span_->args().add(key, number);
  return *this;
}

TraceSpan& TraceSpan::set_integer(std::string_view key, std::int64_t number) {
  if (span_) span_->args().add(key, number);
  return *this;
}

}  // namespace warmfuse
