#pragma once

#include <cstdint>

#include "runtime/record/portion.h"

// Which parameters are sharded, and how their optimizer's state follows them.
namespace warmfuse::runtime {

/// Shards the parameters of at least so many elements over a group, unless that is 0.
struct ShardRule {
  int group = 0;
  std::int64_t min_elements = 0;

  /// Vectors never are: they are small, and which of them a backward reads may depend on the batch's size.
  bool applies_to(const Tensor& parameter) const;
};

/// That of this thread's innermost `ShardScope`.
ShardRule& scoped_shard_rule();
/// For a parameter that is being registered.
void shard_if_asked(const Tensor& parameter);

/// Pins a parameter, unless it is another stage's and has no memory here.
void pin_parameter(const Tensor& parameter);
/// Buffer number `index` of an optimizer's state for the parameter, filled with `value`.
Tensor make_state_for(const Tensor& parameter, std::size_t index, DType dtype, double value);
/// Divides, joins, frees or allocates such a buffer, as the parameter now asks.
void follow_spread(const Tensor& buffer, std::size_t index, const Tensor& parameter);

}  // namespace warmfuse::runtime
