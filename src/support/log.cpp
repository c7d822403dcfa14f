#include "support/log.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "support/settings.h"

namespace warmfuse {
namespace {

std::string_view name_of(Topic topic) { return topic_names.at(static_cast<std::size_t>(topic)); }

// A single write, so that lines from several threads or processes do not mix.
void write_line(std::string_view label, std::string_view message) {
  const std::string line = fmt::format("warmfuse: {}: {}\n", label, message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace

bool log_enabled(Topic topic) {
  return std::ranges::any_of(settings().log_topics,
                             [&](const std::string& name) { return name == "all" || name == name_of(topic); });
}

void log(Topic topic, std::string_view message) {
  if (log_enabled(topic)) write_line(name_of(topic), message);
}

void warn(std::string_view message) { write_line("warning", message); }

}  // namespace warmfuse
