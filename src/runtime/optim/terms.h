#pragma once

#include <cmath>
#include <string_view>

#include "runtime/ops/common.h"
#include "warmfuse/optim.h"

// What the optimizers' rules are made of.
// Each rule records all of a parameter's 0-d arithmetic, in float64, before its full-size arithmetic, so that the
// latter is one unbroken kernel.
namespace warmfuse::optim {

/// For a constructor, where an empty list is a mistake.
inline Tensors at_least_one(std::string_view optimizer, const Tensors& parameters) {
  if (parameters.empty()) fail("{}: there are no parameters", optimizer);
  return parameters;
}

inline Hyperparameter switch_of(const char* name, bool is_on, bool is_fixed = false) {
  return {.name = name, .value = is_on ? 1.0 : 0.0, .is_fixed = is_fixed, .is_optional = true};
}

inline ir::Value times(ir::Value x, double factor) { return x * ops::scalar_like(x, factor); }

/// `x` times a 0-d value of its dtype.
inline ir::Value times(ir::Value x, ir::Value factor) { return x * broadcast(factor, x.shape()); }

/// What a step goes against: the gradient, in the dtype of the parameter `p`, with the decay added.
inline ir::Value slope_of(std::string_view op, const Tensor& grad, ir::Value p, bool maximize, double weight_decay) {
  const ir::Value given = cast(ops::value_of(op, grad), p.dtype());
  const ir::Value g = maximize ? -given : given;
  return weight_decay != 0 ? g + times(p, weight_decay) : g;
}

/// Adds 1 to `step`, and returns the new count.
inline ir::Value count_step(std::string_view op, const Tensor& step) {
  const ir::Value count = ops::value_of(op, step) + 1.0;
  runtime::assign(op, step, count);
  return count;
}

/// 1 - beta^count.
inline ir::Value bias_correction(ir::Value count, double beta) {
  return -ops::call(ir::Op::Expm1, times(count, std::log(beta)));
}

/// Stores beta * buffer + (1 - beta) * x in `buffer`, and returns it.
inline ir::Value update_average(std::string_view op, const Tensor& buffer, ir::Value x, double beta) {
  const ir::Value past = times(ops::value_of(op, buffer), beta);
  const ir::Value average = past + times(x, 1 - beta);
  runtime::assign(op, buffer, average);
  return average;
}

}  // namespace warmfuse::optim
