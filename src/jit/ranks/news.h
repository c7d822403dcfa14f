#pragma once

#include <cstdint>
#include <map>

// What the ranks tell each other beside the signature of each collective, and so at no further cost.
namespace warmfuse::exec::ranks {

/// The state of a rank's random generator.
struct Draws {
  std::uint64_t seed = 0;
  std::uint64_t counter = 0;
};

struct News {
  Draws draws;
  /// The group's collectives before the last run that had any. It is -1 but in a run's first, and ranks that have cut
  /// their work into runs differently have different ones.
  std::int64_t since = -1;
  /// A bit for each set of parameters that the group's ranks must update together: whether this rank has any of
  /// them, and whether it has written to one since then.
  std::uint64_t held = 0;
  std::uint64_t written = 0;

  /// Whether this rank has made an update that the other has left out.
  bool is_ahead_of(const News& other) const {
    return since >= 0 && since == other.since && (written & ~other.written & held & other.held) != 0;
  }
};

using DrawsSource = Draws (*)();
/// Says where to find this rank's generator.
void tell_draws_from(DrawsSource source);
/// For the next collective of a group.
News news_for(int group);

/// The bit of the tensor-parallel layers' shards.
inline constexpr std::uint64_t shards_bit = 1;
/// Another bit. Every rank of the group calls it.
std::uint64_t new_bit(int group);
void note_held(int group, std::uint64_t bit, bool held);
void note_written(int group, std::uint64_t bit);
void note_end_of_run();

/// Another rank's generator and this one's, at their latest collective.
struct Meeting {
  Draws theirs;
  Draws own;
};
/// `rank` is in the job, here and below.
void note_meeting(int rank, const Meeting& meeting);
std::map<int, Meeting> latest_meetings();

}  // namespace warmfuse::exec::ranks
