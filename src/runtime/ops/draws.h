#pragma once

#include <string_view>

#include "warmfuse/tensor.h"

// Overwriting a floating-point tensor with random numbers, with gradients off. `op` opens messages.
namespace warmfuse::ops {

void fill_normally(std::string_view op, const Tensor& tensor, double mean, double stddev);
/// From [low, high).
void fill_uniformly(std::string_view op, const Tensor& tensor, double low, double high);

}  // namespace warmfuse::ops
