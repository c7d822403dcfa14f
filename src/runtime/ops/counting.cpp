// Histograms and distinct elements.

#include <algorithm>
#include <cmath>
#include <optional>

#include "runtime/ops/common.h"
#include "warmfuse/ops.h"

namespace warmfuse {

using namespace ops;

namespace {

/// The order of a matrix's rows, by the first column, then the second, and so on.
Tensor row_order(const Tensor& rows) {
  std::optional<Tensor> order = arange(rows.size(0));
  for (std::int64_t column = rows.size(1) - 1; column >= 0; --column)
    order.emplace(
        record([&] { return order->index_select(0, rows.select(1, column).index_select(0, *order).argsort()); }));
  return *order;
}

UniqueElements distinct(std::string_view op, const Tensor& x, std::optional<std::int64_t> dim, bool sorts) {
  const std::int64_t axis = dim ? axis_of(op, shape_of(op, x), *dim) : 0;
  const Tensor slices = dim ? x.detach() : x.detach().view({shape_of(op, x).numel()});
  const std::int64_t count = slices.size(axis);
  const DeviceScope beside(x.device());
  const Tensor rows = slices.movedim(axis, 0).view({count, slices.shape().erased(axis).numel()});
  const Tensor order = sorts ? row_order(rows) : arange(count);
  const Tensor starts_run = record([&] {
    const Tensor ordered = rows.index_select(0, order);
    return pad((ordered.slice(0, 1) != ordered.slice(0, 0, -1)).any(1), {1, 0}, true).slice(0, 0, count);
  });
  const Tensor starts = nonzero(starts_run).select(1, 0);
  return record([&] {
    const Tensor inverse = index_add(zeros_like(order), 0, order, starts_run.cumsum(0) - 1);
    return UniqueElements{.values = slices.index_select(axis, order.index_select(0, starts)),
                          .inverse_indices = dim ? inverse : inverse.view(x.shape()),
                          .counts = diff(pad(starts, {0, 1}, count))};
  });
}

}  // namespace

UniqueElements unique(const Tensor& x, std::optional<std::int64_t> dim) { return distinct("unique", x, dim, true); }

UniqueElements unique_consecutive(const Tensor& x, std::optional<std::int64_t> dim) {
  return distinct("unique_consecutive", x, dim, false);
}

Tensor bincount(const Tensor& x, const Tensor& weights, std::int64_t minlength) {
  constexpr std::string_view op = "bincount";
  if (shape_of(op, x).size() != 1 || (category(x.dtype()) != 1 && x.numel() > 0))
    fail("{}: needs a vector of integers, got {}{}", op, x.dtype(), x.shape());
  if (weights.defined() && weights.shape() != x.shape())
    fail("{}: the weights are {}, and must be {}", op, weights.shape(), x.shape());
  if (minlength < 0) fail("{}: minlength {} is negative", op, minlength);
  const std::int64_t largest = x.numel() == 0 ? -1 : std::min(max(x).item<std::int64_t>(), to_end - 1);
  const Shape bins = {std::max(largest + 1, minlength)};
  check_shape(op, bins);
  return compute([&] {
    const Value index = check_index(ir::intern(op), value_of(op, x), bins[0]);
    Value added = one_like(index);
    if (weights.defined() && x.numel() > 0)
      added = cast(value_of(op, weights), weights.dtype() == DType::Float32 ? DType::Float32 : DType::Float64);
    return scatter_add(builder().constant(0, added.dtype(), bins), index, added, 0);
  });
}

Tensor histc(const Tensor& x, std::int64_t bins, double min, double max) {
  if (bins < 1 || !(min <= max) || !std::isfinite(max - min))
    fail("histc: cannot make {} bins from {} to {}", bins, min, max);
  check_shape("histc", {bins});
  return compute([&] {
    const Value given = detach(value_of("histc", x));
    const Value v = reshape(cast(given, is_floating(x.dtype()) ? widened(x.dtype()) : DType::Float64), {x.numel()});
    if (x.numel() == 0) return builder().constant(0, x.dtype(), {bins});
    Value low = min == max ? reduce(Op::Min, v, {0}) : runtime_scalar(min, v.dtype(), {1});
    Value high = min == max ? reduce(Op::Max, v, {0}) : runtime_scalar(max, v.dtype(), {1});
    check_condition(ir::intern("histc: the range is not finite"), is_equal((high - low) * 0.0, 0));
    const Value margin = cast(call(Op::Equal, low, high), v.dtype());
    low = broadcast(low - margin, v.shape());
    high = broadcast(high + margin, v.shape());
    const Value is_inside = call(Op::And, call(Op::LessEqual, low, v), call(Op::LessEqual, v, high));
    const Value place = cast((v - low) * scalar_like(v, bins) / (high - low), DType::Int64);
    const Value bin = call(Op::Minimum, call(Op::Maximum, place, zero_like(place)), scalar_like(place, bins - 1));
    return cast(scatter_add(builder().constant(0, DType::Int64, {bins}), bin, cast(is_inside, DType::Int64), 0),
                x.dtype());
  });
}

}  // namespace warmfuse
