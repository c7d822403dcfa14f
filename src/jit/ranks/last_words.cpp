#include "jit/ranks/last_words.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "support/settings.h"

namespace warmfuse::exec::ranks {
namespace {

struct LastWords {
  std::array<char, 400> text;
  std::size_t size;
};

// One is written while the handler may read the other.
constinit std::array<LastWords, 2> drafts{};
constinit std::atomic<std::size_t> final_draft = 0;
constinit std::mutex drafting;
/// A process that it forks inherits the handler, and is no rank.
constinit std::atomic<pid_t> rank_process = 0;

void on_termination(int number) {
  const LastWords& words = drafts[final_draft.load()];
  if (getpid() == rank_process) {
    [[maybe_unused]] const auto written = write(STDERR_FILENO, words.text.data(), words.size);
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

void speak_last_words() {
  rank_process = getpid();
  struct sigaction present = {};
  if (sigaction(SIGTERM, nullptr, &present) == 0 && present.sa_handler == SIG_DFL) std::signal(SIGTERM, on_termination);
}

void note_position(const Message& message, bool waiting) {
  const std::scoped_lock lock(drafting);
  const std::size_t next = 1 - final_draft.load();
  LastWords& words = drafts[next];
  char* const end =
      fmt::format_to_n(words.text.data(), words.text.size() - 1, "warmfuse: rank {} was ended {} {}",
                       settings().rank.value_or(0), waiting ? "while waiting in" : "after", describe(message))
          .out;
  *end = '\n';
  words.size = static_cast<std::size_t>(end + 1 - words.text.data());
  final_draft.store(next);
}

}  // namespace warmfuse::exec::ranks
