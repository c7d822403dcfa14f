#pragma once

#include <cstdint>
#include <string_view>

#include "warmfuse/ops/collective.h"

// What the tensor-parallel layers of C++ and of Python share.
namespace warmfuse::distributed {

/// Throws, naming `layer` and `what`, unless the ranks can have equal shares.
void check_splits(std::string_view layer, std::string_view what, std::int64_t size, const ProcessGroup& group);
/// A copy of this rank's share, without a history.
Tensor share_of(const Tensor& whole, std::int64_t dim, const ProcessGroup& group);

Tensor column_parallel_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const ProcessGroup& group,
                              bool gather_output);
Tensor row_parallel_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const ProcessGroup& group);

}  // namespace warmfuse::distributed
