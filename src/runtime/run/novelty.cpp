#include "runtime/run/novelty.h"

#include <algorithm>
#include <utility>

#include "support/process_mutex.h"

namespace warmfuse::runtime {
namespace {

// A training step has two programs that never come back: the first makes the optimizer's state.
constexpr std::int64_t min_unrepeated = 3;
// A model has a few dozen kinds of pieces. A function that has more makes them up as it goes, and a kernel takes as
// long to compile as thousands of ops take to run.
constexpr std::int64_t trusted_outlines = 128;
constexpr int min_sightings = 16;
// A function may have several branches to get through before any comes back.
constexpr std::int64_t streak_for_stepwise = 8;
// Now and then it is recorded whole all the same, as it may have settled into what can be batched or pieced.
constexpr std::int64_t calls_per_trial = 64;
constexpr std::size_t max_outlines = 1 << 14;

}  // namespace

int& Novelty::sightings_of(const cache::Key& outline) {
  if (sightings_.size() == max_outlines) sightings_.clear();
  return sightings_[outline];
}

bool Novelty::note_miss(const cache::Key& outline) {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  int& sightings = sightings_of(outline);
  if (sightings > 0) return false;
  sightings = 1;
  ++unrepeated_;
  return true;
}

void Novelty::note_return() {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  unrepeated_ = std::max<std::int64_t>(unrepeated_ - 1, 0);
}

bool Novelty::is_restless() const {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  return unrepeated_ >= min_unrepeated;
}

bool Novelty::expects_piece_again(const cache::Key& outline) {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  int& sightings = sightings_of(outline);
  const bool is_trusted = sightings == 0 && piece_outlines_++ < trusted_outlines;
  sightings = is_trusted ? min_sightings : std::min(sightings + 1, min_sightings);
  return sightings == min_sightings;
}

bool Novelty::wants_stepwise_call() const {
  const std::int64_t streak = streak_.load(std::memory_order_relaxed);
  return streak >= streak_for_stepwise && streak % calls_per_trial != 0;
}

bool Novelty::end_call() {
  if (has_made_up_.load(std::memory_order_relaxed)) {
    has_made_up_ = false;
    return ++streak_ == streak_for_stepwise;
  }
  if (streak_.load(std::memory_order_relaxed) != 0) streak_ = 0;
  return false;
}

void Novelty::end_stepwise_call(std::uint64_t trail) {
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  has_made_up_ = false;
  streak_ = std::exchange(sightings_of({.low = trail}), 1) > 0 ? 0 : streak_ + 1;
}

}  // namespace warmfuse::runtime
