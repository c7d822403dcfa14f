#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// Text for a language model with one token per distinct byte.
namespace examples {

inline std::string read_file(const std::filesystem::path& path) {
  if (std::filesystem::is_directory(path)) {
    throw std::runtime_error(fmt::format("cannot read {}: it is a folder", path.string()));
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(fmt::format("cannot read {}: {}", path.string(), std::strerror(errno)));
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
    throw std::runtime_error(fmt::format("cannot read {}: it is in UTF-16 or UTF-32; save it as UTF-8", path.string()));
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

/// The documents and sources of the project at `root`, in a fixed order.
inline std::string read_project(const std::filesystem::path& root) {
  std::set<std::filesystem::path> paths;
  for (const char* folder : {"docs", "include", "src"}) {
    if (!std::filesystem::is_directory(root / folder)) continue;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root / folder)) {
      const std::filesystem::path& path = entry.path();
      if (path.extension() == ".md" || path.extension() == ".h" || path.extension() == ".cpp") paths.insert(path);
    }
  }
  if (paths.empty()) throw std::runtime_error(fmt::format("found no text in {}: name a file", root.string()));
  std::string text;
  for (const std::filesystem::path& path : paths) text += read_text(path);
  return text;
}

/// A text as tokens, with its last tenth held out.
struct Corpus {
  /// Throws unless the text is long enough to train on sequences of `length` tokens.
  Corpus(const std::string& text, std::int64_t length) {
    // Training needs one sequence and the token after it; evaluation needs two tokens.
    const std::int64_t needed = std::max<std::int64_t>(length + 1 + length / 9, 20);
    if (std::ssize(text) < needed) {
      throw std::runtime_error(fmt::format("the text is too short: it has {} bytes, and sequences of {} need {}",
                                           text.size(), length, needed));
    }
    std::array<std::uint8_t, 256> token_of{};
    for (const unsigned char byte : std::set<unsigned char>(text.begin(), text.end())) {
      token_of[byte] = static_cast<std::uint8_t>(alphabet.size());
      alphabet += static_cast<char>(byte);
    }
    const std::size_t split = text.size() - text.size() / 10;
    for (std::size_t i = 0; i < text.size(); ++i) {
      (i < split ? train : held_out).push_back(token_of[static_cast<unsigned char>(text[i])]);
    }
  }

  /// The byte that each token stands for.
  std::string alphabet;
  std::vector<std::uint8_t> train;
  std::vector<std::uint8_t> held_out;
};

}  // namespace examples
