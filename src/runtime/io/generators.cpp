#include "runtime/io/generators.h"

#include <algorithm>
#include <charconv>

#include "jit/ranks/news.h"
#include "runtime/record/generator.h"
#include "support/error.h"
#include "support/settings.h"
#include "support/text.h"

namespace warmfuse::checkpoints {
namespace {

constexpr const char* seed_key = "warmfuse.random_seed";
constexpr const char* counter_key = "warmfuse.random_counter";
constexpr const char* forks_key = "warmfuse.random_forks";
constexpr const char* replica_key = "warmfuse.replica";
constexpr const char* ranks_key = "warmfuse.ranks";
constexpr const char* cut_key = "warmfuse.ranks_per_replica";

std::string key_for(const char* key, int rank) { return fmt::format("{}.{}", key, rank); }

void put_generator(Entries& entries, int rank, std::uint64_t seed, std::uint64_t counter) {
  entries[key_for(seed_key, rank)] = std::to_string(seed);
  entries[key_for(counter_key, rank)] = std::to_string(counter);
}

/// Ranks that hold one copy of the model between them must draw alike.
std::uint64_t ranks_per_replica(const Groups& shards) {
  std::uint64_t count = runtime::LiveStages::most();
  for (const exec::ranks::Group* const group : shards) count *= group->members.size();
  return count;
}

/// Whether this rank has been neither seeded nor set back since.
bool is_recent(const exec::ranks::Meeting& meeting, const RandomState& own) {
  return meeting.own.seed == own.seed && meeting.own.counter <= own.counter;
}

}  // namespace

std::uint64_t number_at(const Entries& metadata, const char* key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) fail("not a checkpoint: its metadata has no {}", key);
  const std::string& text = found->second;
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size())
    fail("{} is '{}', not a whole number", key, excerpt(text));
  return value;
}

Entries describe_generators(const Groups& groups, const Groups& shards) {
  const RandomState own = get_rng_state();
  Entries known;
  put_generator(known, settings().rank.value_or(0), own.seed, own.counter);
  // A rank that does not take part is taken to have drawn as often as this one since they last met.
  Entries heard;
  for (const auto& [rank, meeting] : exec::ranks::latest_meetings()) {
    if (is_recent(meeting, own))
      put_generator(heard, rank, meeting.theirs.seed, meeting.theirs.counter + (own.counter - meeting.own.counter));
  }
  known = merge_entries(groups, known);
  known.merge(merge_entries(groups, heard));

  Entries metadata = {{seed_key, std::to_string(own.seed)},
                      {counter_key, std::to_string(own.counter)},
                      {forks_key, std::to_string(runtime::fork_count())},
                      {replica_key, std::to_string(runtime::replica_index())}};
  if (settings().ranks > 1 && std::ssize(known) == 2 * settings().ranks) {
    metadata[ranks_key] = std::to_string(settings().ranks);
    metadata[cut_key] = std::to_string(ranks_per_replica(shards));
    metadata.merge(known);
  }
  return metadata;
}

SavedGenerators::SavedGenerators(const Entries& metadata, const Groups& shards)
    : own_{.seed = number_at(metadata, seed_key), .counter = number_at(metadata, counter_key)} {
  if (!metadata.contains(replica_key)) return;  // Format 1.
  forks_ = number_at(metadata, forks_key);
  const int ranks = settings().ranks;
  if (metadata.contains(ranks_key) && std::cmp_equal(number_at(metadata, ranks_key), ranks) &&
      number_at(metadata, cut_key) % ranks_per_replica(shards) == 0) {
    for (int rank = 0; rank < ranks; ++rank) {
      all_.push_back({.seed = number_at(metadata, key_for(seed_key, rank).c_str()),
                      .counter = number_at(metadata, key_for(counter_key, rank).c_str())});
    }
    own_ = all_.at(settings().rank.value_or(0));
    return;
  }
  // Replicas that have seeds of their own now go on having them.
  const RandomState present = get_rng_state();
  const auto is_apart = [&](const auto& met) {
    return is_recent(met.second, present) && met.second.theirs.seed != present.seed;
  };
  if (std::ranges::any_of(exec::ranks::latest_meetings(), is_apart)) {
    own_.seed =
        runtime::replica_seed(own_.seed, static_cast<int>(number_at(metadata, replica_key)), runtime::replica_index());
  }
}

void SavedGenerators::restore() const {
  set_rng_state(own_);
  runtime::set_fork_count(forks_);
  for (int rank = 0; rank < std::ssize(all_); ++rank) {
    exec::ranks::note_meeting(rank, {.theirs = {.seed = all_[rank].seed, .counter = all_[rank].counter},
                                     .own = {.seed = own_.seed, .counter = own_.counter}});
  }
}

}  // namespace warmfuse::checkpoints
