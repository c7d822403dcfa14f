#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace warmfuse {

/// What WARMFUSE_LOG can ask for, by its lower-case name or by "all".
enum class Topic : std::uint8_t { Cache, Passes, Kernels };
inline constexpr std::array<std::string_view, 3> topic_names = {"cache", "passes", "kernels"};

bool log_enabled(Topic topic);
/// Writes one line to standard error if the topic is enabled.
void log(Topic topic, std::string_view message);
/// Always writes one line to standard error.
void warn(std::string_view message);

}  // namespace warmfuse
