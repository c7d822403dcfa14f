#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/io/whole.h"
#include "warmfuse/random.h"

// The ranks' random generators in a checkpoint's metadata.
namespace warmfuse::checkpoints {

/// Throws unless the metadata has a whole number there.
std::uint64_t number_at(const Entries& metadata, const char* key);

/// The metadata for this rank's generator, and for those of the whole job if they are known. `groups` are those that
/// save together, and `shards` those of them that shard the model.
Entries describe_generators(const Groups& groups, const Groups& shards);

/// What a checkpoint has for this rank.
class SavedGenerators {
 public:
  SavedGenerators(const Entries& metadata, const Groups& shards);
  void restore() const;

 private:
  RandomState own_;
  std::uint64_t forks_ = 0;
  /// By rank. Empty unless they suit this job.
  std::vector<RandomState> all_;
};

}  // namespace warmfuse::checkpoints
