#include "runtime/ranks/sharding.h"

#include <map>

#include "ir/portions.h"
#include "jit/ranks/group.h"
#include "runtime/gradient/gradient.h"
#include "runtime/ranks/spread.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "support/process_mutex.h"

namespace warmfuse::runtime {
namespace {

/// A parameter has no name yet when it is registered, but the ranks of a group register theirs in one order.
ir::Label next_parameter_label(int group) {
  static auto* const counts = new std::map<int, std::int64_t>;
  const std::scoped_lock lock(process_mutex(Lock::Functions));
  return ir::intern(fmt::format("sharded parameter {}", (*counts)[group]++));
}

Portioning buffer_portioning(const Tensor& parameter, std::size_t index) {
  const Portioning how = update_portioning(parameter);
  return how.group == 0 ? how : how.derived(fmt::format("buffer {}", index));
}

}  // namespace

bool ShardRule::applies_to(const Tensor& parameter) const {
  const TensorImpl& impl = *parameter.impl();
  return group != 0 && parameter.dim() >= 2 && parameter.numel() >= std::max<std::int64_t>(min_elements, 1) &&
         !impl.view && !impl.storage->shares_memory() && !accepts_rows(parameter);
}

ShardRule& scoped_shard_rule() {
  thread_local ShardRule rule;
  return rule;
}

void shard_if_asked(const Tensor& parameter) {
  const ShardRule& rule = scoped_shard_rule();
  if (!rule.applies_to(parameter) || portioned(parameter) != nullptr) return;
  check_can_shard(parameter, rule.group, spread_of(parameter).groups);
  divide_rows(parameter, {.group = rule.group, .label = next_parameter_label(rule.group)});
  spread_of(parameter).is_made_sharded = true;
}

void pin_parameter(const Tensor& parameter) {
  const Spread* const spread = find_spread(*parameter.impl());
  if (spread == nullptr || spread->currency != Currency::Stale) pin(parameter);
}

Tensor make_state_for(const Tensor& parameter, std::size_t index, DType dtype, double value) {
  const Portioning how = buffer_portioning(parameter, index);
  const Shape& shape = parameter.shape();
  Tensor state =
      make_state(how.group == 0 ? shape : ir::portion_shape(shape, exec::ranks::group(how.group).size()), dtype, value);
  if (how.group != 0) {
    state = portioned_tensor({state, how}, shape);
    pin(state);
  }
  follow_spread(state, index, parameter);
  return state;
}

void follow_spread(const Tensor& buffer, std::size_t index, const Tensor& parameter) {
  const Spread* const spread = find_spread(*parameter.impl());
  if (spread == nullptr) return;
  const int group = update_portioning(parameter).group;
  if (portioned(buffer) != nullptr && portioned(buffer)->how.group != group) join_rows(buffer);
  if (portioned(buffer) == nullptr && group != 0) divide_rows(buffer, buffer_portioning(parameter, index));
  if (spread->currency == Currency::Stale) {
    release_elements(buffer);
  } else if (has_released_elements(buffer) && !own_elements(buffer).impl()->storage->is_pending()) {
    const RecordingAside aside;
    pin(buffer);
  }
}

}  // namespace warmfuse::runtime
