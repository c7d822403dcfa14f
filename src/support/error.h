#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "warmfuse/device.h"
#include "warmfuse/dtype.h"
#include "warmfuse/error.h"
#include "warmfuse/shape.h"

template <>
struct fmt::formatter<warmfuse::Shape> : fmt::formatter<std::string_view> {
  auto format(const warmfuse::Shape& shape, fmt::format_context& context) const {
    return fmt::formatter<std::string_view>::format(warmfuse::to_string(shape), context);
  }
};

template <>
struct fmt::formatter<warmfuse::DType> : fmt::formatter<std::string_view> {
  auto format(warmfuse::DType dtype, fmt::format_context& context) const {
    return fmt::formatter<std::string_view>::format(warmfuse::name_of(dtype), context);
  }
};

template <>
struct fmt::formatter<warmfuse::Device> : fmt::formatter<std::string_view> {
  auto format(warmfuse::Device device, fmt::format_context& context) const {
    return fmt::formatter<std::string_view>::format(warmfuse::to_string(device), context);
  }
};

namespace warmfuse {

[[noreturn]] void throw_error(const std::string& message);
[[noreturn]] void throw_internal_error(const std::string& message);

/// Reports the caller's mistake: `fail("matmul: inner sizes {} and {} differ", a, b)`.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... args) {
  throw_error(fmt::format(format, args...));
}

/// Reports a broken invariant of warmfuse's own.
template <class... Args>
[[noreturn]] void internal_error(fmt::format_string<const Args&...> format, const Args&... args) {
  throw_internal_error(fmt::format(format, args...));
}

}  // namespace warmfuse
