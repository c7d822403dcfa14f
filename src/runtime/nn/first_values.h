#pragma once

// How the layers start their tensors.

#include <cmath>
#include <cstdint>

#include "warmfuse/nn/init.h"

namespace warmfuse::nn {

/// Draws those that are defined uniformly within 1 / sqrt(fan) of 0.
inline void draw_for_fan(std::int64_t fan, const Tensors& parameters) {
  const double bound = fan > 0 ? 1 / std::sqrt(static_cast<double>(fan)) : 0;
  for (const Tensor& parameter : parameters) {
    if (parameter.defined()) init::uniform_(parameter, -bound, bound);
  }
}

inline void fill_if_defined(const Tensor& tensor, int value) {
  if (tensor.defined()) init::constant_(tensor, value);
}

}  // namespace warmfuse::nn
