#pragma once

#include <string_view>
#include <vector>

#include "ir/builder.h"
#include "warmfuse/tensor.h"

// The gradients of a list of parameters, for what changes them all before a step. These need an open recording.
namespace warmfuse::optim {

/// A gradient, and its value in at least float32. That of a row set has each row once.
struct Gradient {
  Tensor parameter;
  Tensor tensor;
  ir::Value value;
  ir::Value row_ids;
};

/// Those that exist and have elements.
std::vector<Gradient> gradients_of(std::string_view op, const Tensors& parameters);
void store(std::string_view op, const Gradient& gradient, ir::Value value);
/// The norm of all elements together, on this rank and on those that hold other parts of the model.
ir::Value joint_norm(const Tensors& parameters, const std::vector<Gradient>& gradients, double p);

}  // namespace warmfuse::optim
