#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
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
  Progress(std::int64_t steps, std::int64_t tokens_per_step, std::int64_t steps_per_line = 100)
      : steps_(steps), tokens_per_step_(tokens_per_step), steps_per_line_(steps_per_line) {}

  /// Notes the loss of a step, counted from 1. A report gives the means since the report before. The last ends its
  /// line.
  void update(std::int64_t step, double loss, bool is_last) {
    loss_sum_ += loss;
    ++count_;
    if (first_step_ == 0) {
      first_step_ = step;
      first_step_end_ = Clock::now();
    }
    const std::chrono::duration<double> elapsed = Clock::now() - since_;
    const bool is_due = on_terminal_ ? elapsed.count() > 0.2 : step % steps_per_line_ == 0;
    if (!is_due && !is_last && step > first_step_) return;

    const auto count = static_cast<double>(count_);
    const std::string figures =
        fmt::format("step {}/{}  loss {:.4f}  {:.0f} tokens/s{}", step, steps_, loss_sum_ / count,
                    count * static_cast<double>(tokens_per_step_) / elapsed.count(), time_to_go(step));
    if (on_terminal_) {
      const std::string done(static_cast<std::size_t>(bar_width * step / steps_), '#');
      std::fputs(fmt::format("\r[{:<{}}] {}\033[K{}", done, bar_width, figures, is_last ? "\n" : "").c_str(), stdout);
    } else {
      std::puts(figures.c_str());  // Unlike fmt::print, this does not throw if the reader has gone.
    }
    std::fflush(stdout);
    since_ = Clock::now();
    loss_sum_ = 0;
    count_ = 0;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int bar_width = 14;

  /// By the pace of all steps but the first, which also compiles.
  std::string time_to_go(std::int64_t step) const {
    if (step == first_step_ || step == steps_) return "";
    const std::chrono::duration<double> taken = Clock::now() - first_step_end_;
    const auto seconds = static_cast<std::int64_t>(
        std::ceil(taken.count() * static_cast<double>(steps_ - step) / static_cast<double>(step - first_step_)));
    return fmt::format("  {}:{:02}:{:02} to go", seconds / 3600, seconds / 60 % 60, seconds % 60);
  }

  std::int64_t steps_;
  std::int64_t tokens_per_step_;
  std::int64_t steps_per_line_;
  std::int64_t first_step_ = 0;
  Clock::time_point first_step_end_;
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
