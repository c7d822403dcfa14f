#pragma once

#include <cstdint>
#include <memory>

#include "warmfuse/random.h"

// The process's random generator, as the recorder, the ranks and checkpoints see it.
namespace warmfuse::runtime {

/// Where a random op gets its key, each time that it is recorded or replayed.
struct KeySource {
  /// From the generator that this thread now draws from. Each salt gives other keys.
  explicit KeySource(std::uint64_t key_salt);
  /// Takes the generator's next count.
  std::uint64_t next() const;

  std::shared_ptr<RandomState> state;
  std::uint64_t salt;
};

/// Says which of the data-parallel copies of the model this process trains. If the program has chosen no seed, each
/// copy gets its own.
void set_replica(int index);
int replica_index();
/// The seed for replica `to` of a job whose replicas have seeds of their own, where replica `from` has `seed`.
std::uint64_t replica_seed(std::uint64_t seed, int from, int to);
/// What a dropout's key is combined with, so that each replica and each shard has its own mask. A capture watches it.
std::uint64_t mask_salt(int shard);

/// The forks since the generator was seeded. Each child's seed comes from its number.
std::uint64_t fork_count();
void set_fork_count(std::uint64_t count);

}  // namespace warmfuse::runtime
