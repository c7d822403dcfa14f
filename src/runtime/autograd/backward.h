#pragma once

#include <string_view>

#include "warmfuse/tensor.h"

namespace warmfuse::runtime {

struct BackwardOptions {
  std::string_view op;  ///< For messages.
  bool retain_graph = false;
  bool create_graph = false;
};

/// One backward pass from `outputs`, each with its seed. With `targets` it returns their gradients, undefined
/// where none arrives; with null it adds to the `grad()` of every leaf that it reaches.
Tensors run_backward(const Tensors& outputs, const Tensors& seeds, const Tensors* targets,
                     const BackwardOptions& options);

/// Throws, naming `what`, unless `grad` has this dtype and shape.
void check_gradient(std::string_view what, const Tensor& grad, DType dtype, const Shape& shape);

}  // namespace warmfuse::runtime
