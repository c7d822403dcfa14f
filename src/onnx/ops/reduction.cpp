// Reductions, running totals and sorting.

#include <array>

#include "onnx/operator.h"

namespace warmfuse::onnx {
namespace {

using Reducer = Tensor (*)(const Tensor& x, const Dims& dims, bool keepdim);

template <Reducer reducer>
Outputs run_reduce(const Call& c) {
  const Tensor x = c.wide(0);
  const Dims axes = axes_among(c.list("axes", 1), x.dim());
  // Over no axis, each element is still squared, or whatever else comes before and after the sum.
  if (axes.empty() && c.flag("noop_with_empty_axes"))
    return reducer(x.reshape({x.numel(), 1}), 1, false).reshape(x.shape()).to(c[0].dtype());
  return reducer(x, axes, c.flag("keepdims", true)).to(c[0].dtype());
}

/// The number of elements in a shape is computed so.
Outputs run_reduce_prod(const Call& c) {
  const Value& x = c.value(0);
  if (x.known() == nullptr || x.dim() != 1 || c.flag("noop_with_empty_axes")) return run_reduce<prod>(c);
  Value product = Value::of(1, x.dtype());
  for (std::int64_t i = 0; i < x.shape()[0]; ++i) product = apply(ir::Op::Mul, product, selected(x, 0, i));
  return reshaped(product, c.flag("keepdims", true) ? Shape{1} : Shape());
}

template <bool greatest>
Tensor extreme_over(const Tensor& x, const Dims& dims, bool keepdim) {
  if (x.numel() > 0) return greatest ? amax(x, dims, keepdim) : amin(x, dims, keepdim);
  return full(sum(x, dims, keepdim).shape(), extreme_of(x.dtype(), !greatest), x.dtype());
}

Tensor as_reals(const Tensor& x) { return is_floating(x.dtype()) ? x : x.to(DType::Float64); }
Tensor mean_over(const Tensor& x, const Dims& dims, bool keep) { return mean(as_reals(x), dims, keep); }
Tensor l1_over(const Tensor& x, const Dims& dims, bool keep) { return sum(abs(x), dims, keep); }
Tensor l2_over(const Tensor& x, const Dims& dims, bool keep) { return norm(as_reals(x), 2, dims, keep); }
Tensor squares_over(const Tensor& x, const Dims& dims, bool keep) { return sum(square(x), dims, keep); }
Tensor log_sum_over(const Tensor& x, const Dims& dims, bool keep) { return log(sum(as_reals(x), dims, keep)); }
Tensor log_sum_exp_over(const Tensor& x, const Dims& dims, bool keep) { return logsumexp(as_reals(x), dims, keep); }

template <Tensor (*position_of)(const Tensor&, std::optional<std::int64_t>, bool)>
Outputs run_arg_extreme(const Call& c) {
  const Tensor x = c[0];
  const std::int64_t axis = c.axis(x.dim(), 0);
  const bool keeps = c.flag("keepdims", true);
  if (!c.flag("select_last_index")) return position_of(x, axis, keeps);
  return (x.size(axis) - 1) - position_of(flip(x, axis), axis, keeps);
}

template <Tensor (*running)(const Tensor&, std::int64_t), int neutral>
Outputs run_cumulative(const Call& c) {
  const std::int64_t axis = axis_among(c.value(1).item().integer(), c.value(0).dim());
  const auto in_order = [&](const Tensor& t) { return c.flag("reverse") ? flip(t, axis) : t; };
  const Tensor x = in_order(c[0]);
  const Tensor terms = c.flag("exclusive") && x.numel() > 0 ? padded_axis(x, axis, 1, -1, neutral) : x;
  return in_order(running(terms, axis)).to(x.dtype());
}

Outputs run_top_k(const Call& c) {
  const std::int64_t count = c.has(1) ? c.value(1).item().integer() : c.integer("k");
  const auto [values, indices] = topk(c[0], count, c.integer("axis", -1), c.flag("largest", true));
  return {values, indices};
}

constexpr std::string_view over_axes = "axes keepdims noop_with_empty_axes";
constexpr auto reduction_table = std::to_array<Operator>({
    {"ReduceSum", run_reduce<sum>, over_axes},
    {"ReduceProd", run_reduce_prod, over_axes},
    {"ReduceMean", run_reduce<mean_over>, over_axes},
    {"ReduceMax", run_reduce<extreme_over<true>>, over_axes},
    {"ReduceMin", run_reduce<extreme_over<false>>, over_axes},
    {"ReduceL1", run_reduce<l1_over>, over_axes},
    {"ReduceL2", run_reduce<l2_over>, over_axes},
    {"ReduceSumSquare", run_reduce<squares_over>, over_axes},
    {"ReduceLogSum", run_reduce<log_sum_over>, over_axes},
    {"ReduceLogSumExp", run_reduce<log_sum_exp_over>, over_axes},
    {"ArgMax", run_arg_extreme<argmax>, "axis keepdims select_last_index"},
    {"ArgMin", run_arg_extreme<argmin>, "axis keepdims select_last_index"},
    {"CumSum", run_cumulative<cumsum, 0>, "exclusive reverse"},
    {"CumProd", run_cumulative<cumprod, 1>, "exclusive reverse"},
    {"LogCumSumExp", [](const Call& c) -> Outputs { return logcumsumexp(c[0], c.integer("axis", 0)); }, "axis"},
    {"TopK", run_top_k, "axis k largest sorted"},
});

}  // namespace

std::span<const Operator> reduction_operators() { return reduction_table; }

}  // namespace warmfuse::onnx
