#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "jit/ranks/message.h"
#include "runtime/io/box.h"
#include "runtime/ranks/spread.h"
#include "warmfuse/nn/module.h"

// Where the parts of a model that the ranks hold lie in the whole tensors. What exchanges anything must be called by
// all ranks of the groups; with no groups, nothing is exchanged.
namespace warmfuse::checkpoints {

using exec::ranks::Entries;
using safetensors::Box;
using Groups = std::vector<const exec::ranks::Group*>;

/// A rank that calls alone meets another in something else, and the job ends with both signatures.
struct Call {
  const char* cause;
  const char* signature;
};
inline constexpr Call saving = {
    .cause = "it calls save_checkpoint",
    .signature = "save_checkpoint (every rank must call it for a sharded, tensor-parallel or pipelined model)"};
inline constexpr Call loading = {.cause = "it loads a file into a model",
                                 .signature = "loading a file (every rank that holds a part of the model must)"};

/// The groups over which tensor parallelism has cut any of these, the finest cut first.
Groups shard_groups(const NamedTensors& tensors);
/// The ranks that hold these between them: those groups, then the ones that have a portion each, and then the
/// pipelines. To load, some are not needed: those that divide only an optimizer's state, and the pipelines of a model
/// that was made whole.
Groups saving_groups(const NamedTensors& tensors);
Groups loading_groups(const NamedTensors& tensors, bool with_optimizer);

/// Whether a load leaves this parameter and its state to other stages of a pipeline.
bool is_kept_elsewhere(const Tensor& parameter);

/// What holds this rank's elements of `tensor`, whose `box` is narrowed to them. It exchanges nothing.
Tensor narrow_to_portion(const Tensor& tensor, Box& box);

/// The entries of all ranks that the groups connect. Where two give one name, the earlier in a group wins.
Entries merge_entries(const Groups& groups, Entries own, const Call& call = saving);

/// What this rank has of a tensor in the file.
struct Part {
  Tensor value;
  /// The parameter that it is or belongs to, and so is cut like. Undefined if all ranks have it.
  Tensor parameter = {};
  /// It is one number for each shard, as a count of steps is. The file has a list only if they differ.
  bool per_shard = false;
};
using Parts = std::map<std::string, Part>;

/// Where this rank's shard lies. Shards that are single numbers make a vector.
struct Place {
  Shape whole;
  Box box;
  std::int64_t count = 1;  ///< Of the shards.
  std::int64_t index = 0;
};

class Shards {
 public:
  Shards(const NamedTensors& tensors, const Call& call);

  /// Null if it is not sharded.
  const Place* place_of(const Tensor& parameter) const;

 private:
  std::unordered_map<const runtime::TensorImpl*, Place> places_;
};

}  // namespace warmfuse::checkpoints
