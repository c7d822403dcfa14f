#pragma once

#include <string>

#include "warmfuse/distributed/data_parallel.h"

// The reducer's part in sharding: it divides a model, and gives each rank its rows of the averaged gradients.
namespace warmfuse::runtime {

/// Whether a tensor is portioned over just these ranks.
bool is_divided_among(const Tensor& tensor, int group);

/// Throws if the options are bad, or if the parameters are sharded otherwise already.
void check_sharding(const NamedTensors& parameters, const distributed::DataParallelOptions& options);
/// For the ranks to compare.
std::string describe_sharding(const distributed::DataParallelOptions& options);
/// Shards as much of a parameter as the options ask for, and returns whether its gradient is sharded.
bool apply_sharding(const std::string& name, const Tensor& parameter, const distributed::DataParallelOptions& options);

/// Adds this rank's rows of the ranks' mean of `grad` to the parameter's gradient. Undefined counts as zeros.
void scatter_gradient(const Tensor& parameter, const Tensor& grad, int group);

}  // namespace warmfuse::runtime
