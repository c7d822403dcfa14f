#include <algorithm>
#include <vector>

#include "runtime/ops/images.h"
#include "warmfuse/grad_mode.h"
#include "warmfuse/ops/convolution.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Of each channel, in float64. They have the input's rank.
struct Moments {
  Value mean;
  Value variance;
};

/// Which elements share their statistics: those of a channel, in one example or in all, or those of a few channels.
struct Population {
  bool whole_batch;
  std::int64_t channels = 1;

  std::int64_t size(const Shape& shape) const {
    return (whole_batch ? shape[0] : 1) * channels * shape.product(2, shape.size());
  }

  /// Each step is taken for all values before the next, so that their sums share a loop.
  std::vector<Value> means(std::vector<Value> values) const {
    const Shape whole = values[0].shape();
    Shape spatial;
    for (int axis = 2; axis < whole.size(); ++axis) spatial.push_back(axis);
    for (const Shape& axes : {spatial, whole_batch ? Shape{0} : Shape()}) {
      for (Value& total : values) total = reduce_over(Op::Sum, total, axes);
    }
    for (Value& total : values) {
      if (const Shape shape = total.shape(); channels > 1) {
        const Shape grouped{shape[0], shape[1] / channels, channels};
        total = reshape(broadcast(reduce(Op::Sum, reshape(total, grouped), {2}), grouped), shape);
      }
      total = total / scalar_like(total, std::max<std::int64_t>(size(whole), 1));
    }
    return values;
  }

  /// Sums in float64 hold the square of a narrower number exactly, and so need only one pass over it.
  Moments moments(Value x) const {
    const Value shift = x.dtype() == DType::Float64 ? detach(means({x})[0]) : Value();
    const Value wide = shift ? x - broadcast(shift, x.shape()) : cast(x, DType::Float64);
    const std::vector<Value> both = means({wide, wide * wide});
    const Value first = both[0];
    const Value variance = both[1] - (first * first);
    const Value is_negative = call(Op::Less, variance, zero_like(variance));
    return {.mean = shift ? first + shift : first, .variance = select(is_negative, zero_like(variance), variance)};
  }
};

/// One of the norms, on an input of [N, C, ...] that has been widened.
class ChannelNorm {
 public:
  ChannelNorm(std::string_view op, Value x, double eps) : op_(op), x_(x), eps_(eps) {
    if (x.rank() < 2) fail("{}: the input {} needs a batch and channels", op, x.shape());
    channels_ = Shape::filled(x.rank(), 1).with(1, x.shape()[1]);
  }

  Value apply(const Moments& moments, const Tensor& weight, const Tensor& bias) const {
    const Value spread = call(Op::Sqrt, moments.variance + scalar_like(moments.variance, eps_));
    Value scale = cast(1.0 / spread, x_.dtype());
    if (weight.defined()) scale = scale * broadcast(per_channel("weight", weight), scale.shape());
    const Value centred = x_ - broadcast(cast(moments.mean, x_.dtype()), x_.shape());
    const Value scaled = centred * broadcast(scale, x_.shape());
    return bias.defined() ? scaled + broadcast(per_channel("bias", bias), x_.shape()) : scaled;
  }

  /// By the running statistics, or in training by the input's, towards which those then move.
  Value track(const Population& population, const Operand& momentum, const Tensor& mean, const Tensor& variance,
              const BatchNormOptions& options) const {
    if (!(eps_ >= 0)) fail("{}: eps {} must not be negative", op_, eps_);
    if (mean.defined() != variance.defined()) fail("{}: needs both running_mean and running_var, or neither", op_);
    if (!options.training && !mean.defined()) fail("{}: needs running_mean and running_var outside training", op_);
    Moments running;
    if (mean.defined()) {
      running = {.mean = cast(detach(per_channel("running_mean", mean)), DType::Float64),
                 .variance = cast(detach(per_channel("running_var", variance)), DType::Float64)};
    }
    if (!options.training) return apply(running, options.weight, options.bias);

    const std::int64_t count = population.size(x_.shape());
    if (count == 1) fail("{}: needs more than 1 value per channel in training, got the input {}", op_, x_.shape());
    const Moments moments = population.moments(x_);
    const Value result = apply(moments, options.weight, options.bias);
    if (!mean.defined() || x_.shape().numel() == 0) return result;
    const Value step = operand_value(op_, momentum, DType::Float64, channels_);
    const auto move = [&](const Tensor& state, Value old, Value seen) {
      const Value kept = old * (1.0 - step);
      const Value moved = kept + (mean_over(detach(seen), {0}) * step);
      const GradMode guard = no_grad();
      runtime::assign(op_, state, cast(reshape(detach(moved), state.shape()), state.dtype()));
    };
    const double unbiased = static_cast<double>(count) / static_cast<double>(count - 1);
    move(mean, running.mean, moments.mean);
    move(variance, running.variance, moments.variance * scalar_like(moments.variance, unbiased));
    return result;
  }

 private:
  Value per_channel(std::string_view what, const Tensor& tensor) const {
    const Value v = value_of(op_, tensor);
    if (v.shape() != Shape{channels_[1]} || widened(v.dtype()) != x_.dtype())
      fail("{}: {} is {}{}, and must be {}[{}]", op_, what, v.dtype(), v.shape(), x_.dtype(), channels_[1]);
    return reshape(widen(v), channels_);
  }

  std::string_view op_;
  Value x_;
  double eps_;
  Shape channels_;
};

}  // namespace

Tensor ops::batch_norm_by(const Operand& momentum, const Tensor& x, const Tensor& running_mean,
                          const Tensor& running_var, const BatchNormOptions& options) {
  return map_floating("batch_norm", x, [&](Value v) {
    return ChannelNorm("batch_norm", v, options.eps)
        .track({.whole_batch = true}, momentum, running_mean, running_var, options);
  });
}

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const BatchNormOptions& options) {
  return batch_norm_by(options.momentum, x, running_mean, running_var, options);
}

Tensor instance_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                     const BatchNormOptions& options) {
  return map_floating("instance_norm", x, [&](Value v) {
    return ChannelNorm("instance_norm", v, options.eps)
        .track({.whole_batch = false}, options.momentum, running_mean, running_var, options);
  });
}

Tensor group_norm(const Tensor& x, std::int64_t num_groups, const Tensor& weight, const Tensor& bias, double eps) {
  return map_floating("group_norm", autocast_range(x), [&](Value v) {
    const ChannelNorm norm("group_norm", v, eps);
    if (num_groups < 1 || v.shape()[1] % num_groups != 0)
      fail("group_norm: the channels of {} cannot be cut into {} groups", v.shape(), num_groups);
    return norm.apply(Population{.whole_batch = false, .channels = v.shape()[1] / num_groups}.moments(v), weight, bias);
  });
}

}  // namespace warmfuse
