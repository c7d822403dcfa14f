#pragma once

#include <fmt/format.h>

#include <string>

namespace warmfuse::codegen::cuda {

/// Source code, indented by its braces so that dumps can be read.
class Text {
 public:
  template <class... Args>
  void line(fmt::format_string<const Args&...> format, const Args&... args) {
    add(fmt::format(format, args...));
  }
  /// Adds a line that opens a block.
  template <class... Args>
  void open(fmt::format_string<const Args&...> format, const Args&... args) {
    add(fmt::format(format, args...) + " {");
  }
  void close() { add("}"); }
  void append(const Text& other) { lines_ += other.lines_; }
  bool empty() const { return lines_.empty(); }

  std::string indented() const {
    std::string text;
    std::size_t depth = 0;
    for (std::size_t begin = 0, end = 0; begin < lines_.size(); begin = end) {
      end = lines_.find('\n', begin) + 1;
      if (lines_[begin] == '}') --depth;
      text.append(2 * depth, ' ').append(lines_, begin, end - begin);
      if (lines_[end - 2] == '{') ++depth;
    }
    return text;
  }

 private:
  void add(const std::string& line) { lines_.append(line).push_back('\n'); }

  std::string lines_;
};

}  // namespace warmfuse::codegen::cuda
