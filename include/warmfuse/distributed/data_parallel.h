#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "warmfuse/detail/opaque.h"
#include "warmfuse/distributed/sharding.h"
#include "warmfuse/nn/module.h"
#include "warmfuse/ops/collective.h"

#pragma GCC visibility push(default)

namespace warmfuse::distributed {

/// How gradients of one dtype are grouped. Those of a layer, which is a name up to its last dot, stay together.
enum class Grouping : std::uint8_t {
  PerLayer,  ///< A group for each layer.
  Single,    ///< One group.
  BySize,    ///< A group takes layers until it reaches a limit.
};

/// How gradients are grouped; the limits are for `Grouping::BySize`.
struct CoalesceOptions {
  Grouping mode = Grouping::BySize;                  ///< The rule.
  std::int64_t size_limit = std::int64_t{25} << 20;  ///< In bytes.
  std::optional<std::int64_t> count_limit = {};      ///< In tensors.
};

/// Gradients that share a flat buffer, and so one all-reduce.
struct GradientGroup {
  /// That of every member.
  DType dtype = DType::Float32;
  /// The members' parameters, in order.
  std::vector<std::string> names = {};
  /// Where each member starts: in bytes, a multiple of 256. What lies between the members is zero. A sharded gradient
  /// travels by itself, and takes no room.
  std::vector<std::int64_t> offsets = {};
  /// The size of the buffer.
  std::int64_t bytes = 0;
};

/// Groups the gradients of `parameters`, which come in the order in which the backward finishes them.
std::vector<GradientGroup> coalesce_gradients(const NamedTensors& parameters, const CoalesceOptions& options = {});

/// The options of `DataParallel`.
struct DataParallelOptions {
  /// The ranks that average their gradients.
  ProcessGroup group = {};
  /// Which gradients travel together.
  CoalesceOptions coalesce = {};
  /// Whether each exchange also copies rank 0's buffers to the others, as in PyTorch.
  bool broadcast_buffers = true;
  /// What the ranks divide among them. It stays so once the `DataParallel` is gone. What a `ShardScope` of this group
  /// has sharded counts as under `Sharding::Parameters`.
  Sharding sharding = Sharding::None;
  /// Smaller parameters are not sharded. Nor are vectors and sparse tables.
  std::int64_t min_sharded_elements = default_min_sharded_elements;
};

/// While it lives, every `backward()` ends with the model's gradients averaged over the ranks. So all ranks must call
/// `backward()` equally often, but each may use other shapes, branches and parameters. Each has its own dropout masks,
/// and unless the program has chosen a seed, its own random numbers of every kind.
class DataParallel {
 public:
  /// Copies rank 0's parameters and buffers to the others. Every rank must call it.
  [[nodiscard]] explicit DataParallel(const nn::Module& model, const DataParallelOptions& options = {});
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  ~DataParallel();

  /// Until the end of the scope, gradients only accumulate on each rank. The next exchange takes their sum.
  class NoSync {
   public:
    [[nodiscard]] explicit NoSync(const DataParallel& parallel);
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync();

   private:
    std::shared_ptr<runtime::Reducer> reducer_;
  };
  /// `auto paused = parallel.no_sync();` opens such a scope.
  [[nodiscard]] NoSync no_sync() const { return NoSync(*this); }

  /// The groups of gradients. Rank 0 fixes them in the first exchange, and again if the model has been converted.
  const std::vector<GradientGroup>& groups() const;

 private:
  std::shared_ptr<runtime::Reducer> reducer_;
};

}  // namespace warmfuse::distributed

#pragma GCC visibility pop
