#pragma once

#include <cstdint>

#include "warmfuse/nn/module.h"
#include "warmfuse/ops/collective.h"

#pragma GCC visibility push(default)

// A sharded tensor keeps its shape, but each rank of a group holds only some of its rows. Reading it gathers them, so
// all those ranks must read it. Writing it keeps each rank's own rows.
namespace warmfuse::distributed {

/// What the replicas divide among them. Each includes those before it.
enum class Sharding : std::uint8_t {
  None,            ///< Each has all.
  OptimizerState,  ///< As ZeRO's stage 1.
  Gradients,       ///< As ZeRO's stage 2.
  Parameters,      ///< As ZeRO's stage 3, and FSDP. The ranks must use the same parameters in the same order.
};

/// By default, a parameter with fewer elements is not worth an exchange of its own, and stays whole on every rank.
inline constexpr std::int64_t default_min_sharded_elements = std::int64_t{1} << 14;

/// Shards each parameter that this thread registers until the end of the scope, so that no rank holds the whole model
/// while it is made. All ranks of the group must make the same. From the same seed, it has the values that one process
/// would give it. Vectors and sparse tables stay whole.
class ShardScope {
 public:
  [[nodiscard]] explicit ShardScope(const ProcessGroup& group = {},
                                    std::int64_t min_elements = default_min_sharded_elements);
  ShardScope(const ShardScope&) = delete;
  ShardScope& operator=(const ShardScope&) = delete;
  ~ShardScope();

 private:
  int previous_group_;
  std::int64_t previous_min_elements_;
};

/// Does with a tensor that no module registers what a `ShardScope`, if one is open, does with a parameter.
void shard_in_scope(const Tensor& parameter);

/// Makes the model's parameters whole on every rank, so that one can use it alone. Every rank must call it. Training
/// may go on: gradients and optimizer state stay sharded.
void unshard(const nn::Module& model);

/// A view of the rows of a sharded tensor that this rank holds, which may be none. Of any other tensor, all.
Tensor local_rows(const Tensor& tensor);

}  // namespace warmfuse::distributed

#pragma GCC visibility pop
