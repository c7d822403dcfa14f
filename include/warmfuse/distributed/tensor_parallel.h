#pragma once

#include <cstdint>

#include "warmfuse/nn/module.h"
#include "warmfuse/ops/collective.h"

#pragma GCC visibility push(default)

// Linear layers whose weights are split over the ranks of a group. Sizes are those of the whole layer. From one seed,
// the shards are the parts of the `nn::Linear` that one process would make.
namespace warmfuse::distributed {

/// Each rank computes its share of the outputs, from an input that is equal on all.
class ColumnParallelLinear : public nn::ModuleOf<ColumnParallelLinear> {
 public:
  /// With `gather_output`, every rank gets all outputs.
  ColumnParallelLinear(std::int64_t in_features, std::int64_t out_features, const ProcessGroup& group = {},
                       bool has_bias = true, bool gather_output = false);
  /// From [..., in_features] to [..., out_features / ranks], unless the outputs are gathered.
  Tensor forward(const Tensor& x) const;

  Tensor weight;  ///< [out_features / ranks, in_features].
  Tensor bias;    ///< [out_features / ranks], or undefined.

 private:
  ProcessGroup group_;
  bool gather_output_;
};

/// Each rank takes its share of the inputs, as a column-parallel layer leaves it, and all get the whole result.
class RowParallelLinear : public nn::ModuleOf<RowParallelLinear> {
 public:
  RowParallelLinear(std::int64_t in_features, std::int64_t out_features, const ProcessGroup& group = {},
                    bool has_bias = true);
  /// From [..., in_features / ranks] to [..., out_features].
  Tensor forward(const Tensor& x) const;

  Tensor weight;  ///< [out_features, in_features / ranks].
  Tensor bias;    ///< Whole, on every rank.

 private:
  ProcessGroup group_;
};

/// Says that the ranks of `group` hold consecutive parts of this parameter or buffer along `dim`, of any lengths. A
/// checkpoint then holds it whole, and `clip_grad_norm_` counts all parts. The layers above do it for theirs.
void mark_sharded(const Tensor& parameter, const ProcessGroup& group, std::int64_t dim = 0);

}  // namespace warmfuse::distributed

#pragma GCC visibility pop
