#include "warmfuse/distributed/sharding.h"

#include <utility>

#include "runtime/ranks/sharding.h"
#include "runtime/record/recorder.h"
#include "support/error.h"

namespace warmfuse::distributed {

ShardScope::ShardScope(const ProcessGroup& group, std::int64_t min_elements)
    : previous_group_(runtime::scoped_shard_rule().group),
      previous_min_elements_(runtime::scoped_shard_rule().min_elements) {
  if (min_elements < 0) fail("ShardScope: min_elements {} must not be negative", min_elements);
  runtime::scoped_shard_rule() = {.group = group.size() > 1 ? group.id() : 0, .min_elements = min_elements};
}

ShardScope::~ShardScope() {
  runtime::scoped_shard_rule() = {.group = previous_group_, .min_elements = previous_min_elements_};
}

void shard_in_scope(const Tensor& parameter) {
  if (!parameter.is_leaf()) fail("shard_in_scope: the tensor has a history; detach it first");
  if (runtime::scoped_shard_rule().group == 0) return;
  runtime::pin(parameter);
  runtime::shard_if_asked(parameter);
}

void unshard(const nn::Module& model) {
  runtime::end_segment("it calls unshard");
  for (const Tensor& parameter : model.parameters()) {
    if (runtime::portioned(parameter) == nullptr || parameter.impl()->view) continue;
    // Another stage's has no value here, and share_parameters gives it one.
    const bool is_released = runtime::has_released_elements(parameter);
    runtime::join_rows(parameter);
    if (is_released) runtime::release_elements(parameter);
  }
}

Tensor local_rows(const Tensor& tensor) {
  const std::optional<runtime::Portion> portion = runtime::portion_of(tensor);
  return portion ? portion->rows : tensor.detach();
}

}  // namespace warmfuse::distributed
