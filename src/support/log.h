#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace warmfuse {

/// What WARMFUSE_LOG can ask for, by its lower-case name or by "all".
enum class Topic : std::uint8_t { Cache, Passes, Kernels, Autograd, Memory, Cuda };
inline constexpr auto topic_names =
    std::to_array<std::string_view>({"cache", "passes", "kernels", "autograd", "memory", "cuda"});

/// Each level includes those before it. Errors are exceptions, so the first prints nothing. Debug is for what happens
/// at every op.
enum class LogLevel : std::uint8_t { Error, Warning, Info, Debug };
inline constexpr auto log_level_names = std::to_array<std::string_view>({"error", "warning", "info", "debug"});

bool log_enabled(Topic topic, LogLevel level = LogLevel::Info);
/// Writes one line to standard error, and to any trace, if the topic is enabled at that level.
void log(Topic topic, std::string_view message, LogLevel level = LogLevel::Info);
/// The same at the debug level for several lines, which must hold no text of a user's: `log` escapes control
/// characters.
void log_lines(Topic topic, std::string_view lines);
/// The same as `log` for a warning, which has no topic and shows by default.
void warn(std::string_view message);

}  // namespace warmfuse
