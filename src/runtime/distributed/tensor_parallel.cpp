#include "warmfuse/distributed/tensor_parallel.h"

#include <algorithm>

#include "runtime/distributed/split_linear.h"
#include "runtime/ops/common.h"
#include "runtime/ranks/spread.h"
#include "warmfuse/autograd.h"
#include "warmfuse/nn/layers.h"
#include "warmfuse/ops.h"

namespace warmfuse::distributed {
namespace {

Tensor shard_of(const Tensor& whole, std::int64_t dim, const ProcessGroup& group) {
  Tensor shard = share_of(whole, dim, group);
  mark_sharded(shard, group, dim);
  return shard;
}

/// From a layer's first use on, as before that each rank may set up its shard as it likes.
void keep_in_step(const Tensor& weight, const ProcessGroup& group) {
  if (group.size() > 1 && is_grad_enabled()) runtime::Lockstep::of_shards(group.id()).add(weight);
}

}  // namespace

void check_splits(std::string_view layer, std::string_view what, std::int64_t size, const ProcessGroup& group) {
  if (size % group.size() != 0) fail("{}: {} {} does not split among {} ranks", layer, what, size, group.size());
}

Tensor share_of(const Tensor& whole, std::int64_t dim, const ProcessGroup& group) {
  const std::int64_t length = whole.size(dim) / group.size();
  return whole.detach().slice(dim, group.rank() * length, (group.rank() + 1) * length).clone();
}

Tensor column_parallel_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const ProcessGroup& group,
                              bool gather_output) {
  keep_in_step(weight, group);
  return runtime::record([&] {
    const Tensor share = linear(replicate(x, group), weight, bias);
    return gather_output ? all_gather(share, -1, group) : share;
  });
}

Tensor row_parallel_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const ProcessGroup& group) {
  keep_in_step(weight, group);
  return runtime::record([&] {
    const Tensor sum = all_reduce(linear(x, weight), group);
    return bias.defined() ? sum + ops::autocast_down(bias) : sum;
  });
}

void mark_sharded(const Tensor& parameter, const ProcessGroup& group, std::int64_t dim) {
  runtime::impl_of("mark_sharded", parameter);
  const std::int64_t axis = ops::axis_of("mark_sharded", parameter.dim() == 0 ? Shape{1} : parameter.shape(), dim);
  if (group.size() == 1) return;
  runtime::add_spread(parameter, group.id());
  std::vector<runtime::Shard>& shards = runtime::spread_of(parameter).shards;
  std::erase_if(shards, [&](const runtime::Shard& shard) { return shard.group == group.id(); });
  shards.push_back({.group = group.id(), .axis = axis});
}

ColumnParallelLinear::ColumnParallelLinear(std::int64_t in_features, std::int64_t out_features,
                                           const ProcessGroup& group, bool has_bias, bool gather_output)
    : group_(group), gather_output_(gather_output) {
  check_splits("ColumnParallelLinear", "out_features", out_features, group);
  const nn::Linear whole(in_features, out_features, has_bias);
  weight = shard_of(whole.weight, 0, group);
  if (has_bias) bias = shard_of(whole.bias, 0, group);
  register_parameter("weight", weight);
  register_parameter("bias", bias);
}

Tensor ColumnParallelLinear::forward(const Tensor& x) const {
  return column_parallel_linear(x, weight, bias, group_, gather_output_);
}

RowParallelLinear::RowParallelLinear(std::int64_t in_features, std::int64_t out_features, const ProcessGroup& group,
                                     bool has_bias)
    : group_(group) {
  check_splits("RowParallelLinear", "in_features", in_features, group);
  const nn::Linear whole(in_features, out_features, has_bias);
  weight = shard_of(whole.weight, 1, group);
  if (has_bias) bias = whole.bias;
  register_parameter("weight", weight);
  register_parameter("bias", bias);
}

Tensor RowParallelLinear::forward(const Tensor& x) const { return row_parallel_linear(x, weight, bias, group_); }

}  // namespace warmfuse::distributed
