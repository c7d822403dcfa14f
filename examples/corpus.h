#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "files.h"

// Text for a language model with one token per distinct byte.
namespace examples {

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
  if (paths.empty()) fail("found no text in {}: name a file", root.string());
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
      fail("the text is too short: it has {} bytes, and sequences of {} need {}", text.size(), length, needed);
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
