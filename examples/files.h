#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

// How both demos read a user's files, and refuse what they cannot use.
namespace examples {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}

inline std::string read_file(const std::filesystem::path& path) {
  if (std::filesystem::is_directory(path)) fail("cannot read {}: it is a folder", path.string());
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read {}: {}", path.string(), std::strerror(errno));
  return {std::istreambuf_iterator<char>(file), {}};
}

/// A text as it would be had it been saved on Linux: with no byte-order marks, and with plain line ends.
inline std::string read_text(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  // Without a mark, these encodings still show by their zeros: in every other byte, or in three of four.
  const auto is_zero = [&](std::size_t i) { return i < bytes.size() && bytes[i] == '\0'; };
  const bool has_zeros = (is_zero(0) && is_zero(2)) != (is_zero(1) && is_zero(3));
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF") ||
      bytes.starts_with(std::string("\0\0\xFE\xFF", 4)) || has_zeros) {
    fail("cannot read {}: it is in UTF-16 or UTF-32; save it as UTF-8", path.string());
  }
  std::string text;
  for (std::string_view rest = bytes; !rest.empty();) {
    constexpr std::string_view mark = "\xEF\xBB\xBF";
    if (rest.starts_with(mark)) {
      rest.remove_prefix(mark.size());
    } else {
      text += rest[0] == '\r' ? '\n' : rest[0];
      rest.remove_prefix(rest.starts_with("\r\n") ? 2 : 1);
    }
  }
  return text;
}

}  // namespace examples
