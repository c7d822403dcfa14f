#include "warmfuse/distributed/tensor_parallel.h"

#include <algorithm>

#include "runtime/ops/common.h"
#include "runtime/ranks/spread.h"
#include "warmfuse/autograd.h"
#include "warmfuse/nn/layers.h"
#include "warmfuse/ops.h"

namespace warmfuse::distributed {
namespace {

void check_splits(std::string_view layer, std::string_view what, std::int64_t size, const ProcessGroup& group) {
  if (size % group.size() != 0) fail("{}: {} {} does not split among {} ranks", layer, what, size, group.size());
}

Tensor shard_of(const Tensor& whole, std::int64_t dim, const ProcessGroup& group) {
  const std::int64_t length = whole.size(dim) / group.size();
  Tensor shard = whole.detach().slice(dim, group.rank() * length, (group.rank() + 1) * length).clone();
  mark_sharded(shard, group, dim);
  return shard;
}

/// From a layer's first use on, as before that each rank may set up its shard as it likes.
void keep_in_step(const Tensor& weight, const ProcessGroup& group) {
  if (group.size() > 1 && is_grad_enabled()) runtime::Lockstep::of_shards(group.id()).add(weight);
}

}  // namespace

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
  keep_in_step(weight, group_);
  return runtime::record([&] {
    const Tensor share = linear(replicate(x, group_), weight, bias);
    return gather_output_ ? all_gather(share, -1, group_) : share;
  });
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

Tensor RowParallelLinear::forward(const Tensor& x) const {
  keep_in_step(weight, group_);
  return runtime::record([&] {
    const Tensor sum = all_reduce(linear(x, weight), group_);
    return bias.defined() ? sum + ops::autocast_down(bias) : sum;
  });
}

}  // namespace warmfuse::distributed
