#pragma once

#include <concepts>
#include <functional>
#include <optional>
#include <string>

#include "warmfuse/grad_mode.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// The options of `grad`.
struct GradOptions {
  /// One per output; an output of a single element may leave it out.
  Tensors grad_outputs = {};
  /// Keeps saved values for another backward pass. Defaults to `create_graph`.
  std::optional<bool> retain_graph = {};
  /// Gives the results a history, so that they can be differentiated in turn.
  bool create_graph = false;
  /// An input that the outputs do not depend on gets an undefined tensor instead of an error.
  bool allow_unused = false;
};

/// The derivative of the sum of `outputs` by each of `inputs`. No leaf's `grad()` changes.
Tensors grad(const Tensors& outputs, const Tensors& inputs, const GradOptions& options = {});
Tensor grad(const Tensor& output, const Tensor& input, const GradOptions& options = {});
/// For one output: `grad(loss, model.parameters())`. As a template, it leaves `grad({loss}, inputs)` unambiguous.
template <std::same_as<Tensor> Output>
Tensors grad(const Output& output, const Tensors& inputs, const GradOptions& options = {}) {
  return grad(Tensors{output}, inputs, options);
}

/// An op with a derivative of its own. Either function may read values and call other libraries.
struct CustomOp {
  /// Opens messages.
  std::string name;
  /// Runs with gradients off.
  std::function<Tensors(const Tensors& inputs)> forward;
  /// Returns one gradient per input, undefined where there is none. `grads` has one defined tensor per output.
  /// `inputs` are as `forward` left them, and a write to one reaches the tensor that was given.
  std::function<Tensors(const Tensors& inputs, const Tensors& outputs, const Tensors& grads)> backward;

  /// Calls `forward`, and gives its results a history that leads to `backward`.
  Tensors operator()(const Tensors& inputs) const;
};

/// Runs `block` without saving its intermediate values: the backward pass computes them again, with the same
/// random numbers.
Tensors checkpoint(const std::function<Tensors()>& block);
Tensor checkpoint(const std::function<Tensor()>& block);

}  // namespace warmfuse

#pragma GCC visibility pop
