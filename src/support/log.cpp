#include "support/log.h"

#include <fmt/format.h>

#include <cstdio>
#include <string>

#include "support/settings.h"
#include "support/text.h"
#include "support/trace.h"

namespace warmfuse {
namespace {

std::string_view name_of(Topic topic) { return topic_names.at(static_cast<std::size_t>(topic)); }

// A single write, so that lines from several threads or processes do not mix.
void write_line(std::string_view label, std::string_view message) {
  const std::string line = fmt::format("warmfuse: {}: {}\n", label, message);
  std::fwrite(line.data(), 1, line.size(), stderr);
  if (trace::enabled()) trace::instant(trace::Category::Log, label, trace::Args().add("message", message));
}

}  // namespace

bool log_enabled(Topic topic, LogLevel level) {
  return level <= settings().log.topics[static_cast<std::size_t>(topic)];
}

void log(Topic topic, std::string_view message, LogLevel level) {
  if (log_enabled(topic, level)) write_line(name_of(topic), printable(message));
}

void log_lines(Topic topic, std::string_view lines) {
  if (log_enabled(topic, LogLevel::Debug)) write_line(name_of(topic), lines);
}

void warn(std::string_view message) {
  if (settings().log.warnings) write_line("warning", printable(message));
}

}  // namespace warmfuse
