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
  /// A bit for each of the group's replicated models that has been written to since then.
  std::uint64_t written = 0;

  /// Whether one of the two ranks has updated a model, and the other has not.
  bool parts_from(const News& other) const { return since >= 0 && since == other.since && written != other.written; }
};

using DrawsSource = Draws (*)();
/// Says where to find this rank's generator.
void tell_draws_from(DrawsSource source);
/// For the next collective of a group.
News news_for(int group);
/// The bit of a new model that the group's ranks replicate.
std::uint64_t add_model(int group);
void note_written(int group, std::uint64_t model);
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
