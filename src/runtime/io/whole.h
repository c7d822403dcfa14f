#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "jit/ranks/message.h"
#include "runtime/ranks/spread.h"
#include "warmfuse/nn/module.h"

// From the parts of a model that the ranks hold to whole tensors, and back. What exchanges anything must be called by
// all ranks of the groups; with no groups, nothing is exchanged.
namespace warmfuse::checkpoints {

using exec::ranks::Entries;
using Groups = std::vector<const exec::ranks::Group*>;

/// The groups over which any of these is sharded, the finest cut first.
Groups shard_groups(const NamedTensors& tensors);
/// Those and then the groups of the pipelines that have divided them.
Groups cut_groups(const NamedTensors& tensors);

/// The entries of all ranks that the groups connect. Where two give one name, the earlier in a group wins.
Entries merge_entries(const Groups& groups, Entries own);

/// What this rank has of a tensor in the file.
struct Part {
  Tensor value;
  /// How the parameter lies that it is or belongs to. Null if all ranks have that.
  const runtime::Spread* spread = nullptr;
  /// It is one number for each shard, as a count of steps is. The file has a list only if they differ.
  bool per_shard = false;
};
using Parts = std::map<std::string, Part>;

/// The whole tensors, by name. A rank that does not `keep` them only helps the others.
NamedTensors make_whole(Parts parts, const Groups& groups, bool keep);

/// Where this rank's shards lie in the whole tensors.
class Shards {
 public:
  explicit Shards(const NamedTensors& tensors);

  /// This rank's part of what a file has under `name` for `parameter` or for its state. Throws unless that is whole.
  /// Under `may_be_part`, it may be the part already.
  Tensor part_of(const Tensor& parameter, const std::string& name, const Tensor& saved, bool may_be_part) const;
  /// The same for a `per_shard` number.
  Tensor number_of(const Tensor& parameter, const Tensor& saved) const;

 private:
  struct Place {
    Shape whole;
    Shape start;
    std::int64_t count = 1;  ///< Of the shards.
    std::int64_t index = 0;
  };

  std::unordered_map<const runtime::TensorImpl*, Place> places_;
};

}  // namespace warmfuse::checkpoints
