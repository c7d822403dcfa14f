#include "runtime/ops/common.h"
#include "runtime/optim/gradients.h"
#include "warmfuse/autograd.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

using namespace ops;

Tensor clip_grad_norm_(const Tensors& parameters, double max_norm, double norm_type) {
  constexpr std::string_view op = "clip_grad_norm_";
  if (!(max_norm >= 0)) fail("{}: max_norm {} must not be negative", op, max_norm);
  if (!(norm_type > 0)) fail("{}: norm_type {} must be positive", op, norm_type);
  const GradMode guard = no_grad();
  const runtime::OriginScope origin(ir::Role::Optimizer);
  return compute([&] {
    const std::vector<Gradient> gradients = gradients_of(op, parameters);
    const Value norm = joint_norm(parameters, gradients, norm_type);
    const Value divisor = norm + 1e-6;
    const Value ratio = scalar_like(norm, max_norm) / divisor;
    const Value factor = call(Op::Minimum, ratio, one_like(ratio));
    for (const Gradient& gradient : gradients) {
      const Value g = gradient.value;
      store(op, gradient, g * broadcast(cast(factor, g.dtype()), g.shape()));
    }
    return norm;
  });
}

void clip_grad_value_(const Tensors& parameters, double clip_value) {
  constexpr std::string_view op = "clip_grad_value_";
  if (!(clip_value >= 0)) fail("{}: clip_value {} must not be negative", op, clip_value);
  const GradMode guard = no_grad();
  const runtime::OriginScope origin(ir::Role::Optimizer);
  runtime::with_recording([&] {
    for (const Gradient& gradient : gradients_of(op, parameters)) {
      const Value limit = scalar_like(gradient.value, clip_value);
      store(op, gradient, call(Op::Minimum, call(Op::Maximum, gradient.value, -limit), limit));
    }
  });
}

}  // namespace warmfuse::optim
