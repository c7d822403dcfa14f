#include "jit/ranks/news.h"

#include <atomic>
#include <utility>

#include "support/process_mutex.h"

namespace warmfuse::exec::ranks {
namespace {

struct Pace {
  std::int64_t collectives = 0;
  std::int64_t run = -1;  ///< The last that had any.
  std::int64_t since = 0;
  std::uint64_t written = 0;
  std::uint64_t held = 0;
  std::uint64_t bits_given = 0;
};

struct Hearsay {
  std::map<int, Pace> paces;
  std::map<int, Meeting> meetings;
};

Hearsay& hearsay() {
  static auto* const instance = new Hearsay;
  return *instance;
}

constinit DrawsSource draws_source = nullptr;
constinit std::atomic<std::int64_t> runs_ended = 0;

}  // namespace

void tell_draws_from(DrawsSource source) { draws_source = source; }

News news_for(int group) {
  News news{.draws = draws_source != nullptr ? draws_source() : Draws()};
  const std::scoped_lock lock(process_mutex(Lock::Random));
  Pace& pace = hearsay().paces[group];
  if (const std::int64_t run = runs_ended; std::exchange(pace.run, run) != run) {
    news.since = std::exchange(pace.since, pace.collectives);
    news.held = pace.held;
    news.written = std::exchange(pace.written, 0);
  }
  ++pace.collectives;
  return news;
}

std::uint64_t new_bit(int group) {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  return shards_bit << (1 + hearsay().paces[group].bits_given++ % 63);
}

void note_held(int group, std::uint64_t bit, bool held) {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  Pace& pace = hearsay().paces[group];
  pace.held = held ? pace.held | bit : pace.held & ~bit;
  if (!held) pace.written &= ~bit;
}

void note_written(int group, std::uint64_t bit) {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  hearsay().paces[group].written |= bit;
}

void note_end_of_run() { runs_ended.fetch_add(1, std::memory_order_relaxed); }

void note_meeting(int rank, const Meeting& meeting) {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  hearsay().meetings[rank] = meeting;
}

std::map<int, Meeting> latest_meetings() {
  const std::scoped_lock lock(process_mutex(Lock::Random));
  return hearsay().meetings;
}

}  // namespace warmfuse::exec::ranks
