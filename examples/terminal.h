#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cwchar>
#include <cwctype>
#include <string>
#include <string_view>

namespace examples {

/// Reports on training: a bar that redraws itself on a terminal, and plain lines anywhere else.
class Progress {
 public:
  Progress(std::int64_t steps, std::int64_t tokens_per_step) : steps_(steps), tokens_per_step_(tokens_per_step) {}

  /// Notes the loss of a step, counted from 1. A report gives the means since the report before.
  void update(std::int64_t step, double loss, bool is_last) {
    loss_sum_ += loss;
    ++count_;
    const std::chrono::duration<double> elapsed = Clock::now() - since_;
    const bool is_due = on_terminal_ ? elapsed.count() > 0.2 : step % 100 == 0;
    if (!is_due && !is_last && step > 1) return;

    const auto count = static_cast<double>(count_);
    const std::string figures = fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s", step, steps_, loss_sum_ / count,
                                            count * static_cast<double>(tokens_per_step_) / elapsed.count());
    if (on_terminal_) {
      const std::string done(static_cast<std::size_t>(bar_width * step / steps_), '#');
      fmt::print("\r[{:<{}}] {}\033[K{}", done, bar_width, figures, is_last ? "\n" : "");
    } else {
      fmt::print("{}\n", figures);
    }
    std::fflush(stdout);
    since_ = Clock::now();
    loss_sum_ = 0;
    count_ = 0;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int bar_width = 28;

  std::int64_t steps_;
  std::int64_t tokens_per_step_;
  bool on_terminal_ = isatty(STDOUT_FILENO) != 0;
  Clock::time_point since_ = Clock::now();
  double loss_sum_ = 0;
  std::int64_t count_ = 0;
};

/// `bytes` with a "?" for each that the locale cannot print, so that no sample garbles the terminal.
inline std::string printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    std::mbstate_t state{};
    wchar_t character = 0;
    const std::size_t size = std::mbrtowc(&character, bytes.data(), bytes.size(), &state);
    const bool is_shown =
        size <= bytes.size() && (std::iswprint(character) != 0 || character == L'\n' || character == L'\t');
    text += is_shown ? bytes.substr(0, size) : "?";
    bytes.remove_prefix(is_shown ? size : 1);
  }
  return text;
}

}  // namespace examples
