#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <string_view>
#include <tuple>

namespace examples {

/// The signal that has asked the run to stop, or 0.
inline std::atomic<int> stop_signal = 0;

inline void ask_to_stop(int number) {
  using Clock = std::chrono::steady_clock;
  static constinit std::atomic<Clock::time_point> first_heard;
  const Clock::time_point now = Clock::now();
  Clock::time_point first;
  // One Ctrl-C arrives twice where a wrapper, such as `timeout`, passes on what the whole group has heard.
  constexpr std::chrono::seconds echo(1);
  stop_signal = number;
  if (first_heard.compare_exchange_strong(first, now)) {
    constexpr std::string_view note = "\nsaving after this step; a second Ctrl-C would lose what is not saved\n";
    std::ignore = write(STDERR_FILENO, note.data(), note.size());
  } else if (number == SIGINT && now - first > echo) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

/// From here on, Ctrl-C and the like only ask. Another Ctrl-C, a second or more later, ends the process at once.
inline void catch_stop_signals() {
  std::signal(SIGINT, ask_to_stop);
  std::signal(SIGTERM, ask_to_stop);
  if (std::signal(SIGHUP, ask_to_stop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // As under nohup.
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee` that reads the output.
}

}  // namespace examples
