#include "runtime/ops/images.h"

#include <algorithm>
#include <limits>

#include "ir/convolution.h"
#include "runtime/ops/indices.h"
#include "runtime/record/alias.h"

namespace warmfuse::ops {

Shape per_axis(std::string_view op, std::string_view what, const Dims& values, int axes, std::int64_t least) {
  const Shape& given = values;
  if (given.size() != 1 && given.size() != axes)
    fail("{}: {} is {}, and must be one number or one for each of the {} spatial axes", op, what, given, axes);
  constexpr std::int64_t most = std::numeric_limits<std::int32_t>::max();
  if (std::ranges::min(given) < least || std::ranges::max(given) > most)
    fail("{}: {} is {}, and must be from {} to {}", op, what, given, least, most);
  return given.size() == axes ? given : Shape::filled(axes, given[0]);
}

ir::attr::Window window_of(std::string_view op, const Shape& stride, const Shape& dilation, const Shape& padding,
                           std::int64_t groups) {
  ir::attr::Window window{.groups = static_cast<std::int32_t>(per_axis(op, "groups", groups, 1, 1)[0])};
  for (int axis = 0; axis < stride.size(); ++axis) {
    window.stride.at(axis) = static_cast<std::int32_t>(stride[axis]);
    window.dilation.at(axis) = static_cast<std::int32_t>(dilation[axis]);
    window.padding.at(axis) = static_cast<std::int32_t>(padding[axis]);
  }
  return window;
}

ImageBatch::ImageBatch(std::string_view name, int spatial_axes, Value x)
    : op(name), axes(spatial_axes), given(x.shape()), value(x) {
  if (given.size() != axes + 1 && given.size() != axes + 2)
    fail("{}: the input {} must have {} dimensions, or {} without a batch", op, given, axes + 2, axes + 1);
  if (given.size() == axes + 1) value = reshape(x, given.inserted(0, 1));
}

void ImageBatch::require_pixels() const {
  if (sizes().numel() == 0) fail("{}: the input {} has no pixels", op, given);
}

Value ImageBatch::channels_last() const { return permute(value, ir::channels_last_order(axes + 2)); }

Shape ImageBatch::last_shape(const Shape& pixels, std::int64_t depth) const {
  Shape shape = pixels.inserted(0, count());
  shape.push_back(depth);
  check_shape(op, shape);
  return shape;
}

Tensor ImageBatch::result(Value last) const {
  return first_result(permute(last, ir::channels_first_order(last.rank())));
}

Tensor ImageBatch::first_result(Value first) const {
  return runtime::as_contiguous(tensor_of(given.size() == axes + 1 ? reshape(first, first.shape().erased(0)) : first));
}

Value pick_along(Value x, int axis, Value index) {
  const std::int64_t count = index.shape().numel();
  index = call(Op::Maximum, index, zero_like(index));
  index = call(Op::Minimum, index, scalar_like(index, x.shape()[axis] - 1));
  return gather(x, spread(index, x.shape().with(axis, count), axis), axis);
}

Value resample(std::string_view op, Value x, int axis, Value index, Value weights, bool ragged) {
  const std::int64_t count = index.shape()[0];
  const std::int64_t taps = index.shape()[1];
  const Shape shape = x.shape().with(axis, count);
  check_shape(op, shape.inserted(axis + 1, taps));
  const auto weighted = [&](Value at, Value weight) {
    const Value seen = pick_along(x, axis, at);
    weight = broadcast(reshape(weight, Shape::filled(x.rank(), 1).with(axis, at.shape().numel())), seen.shape());
    return (ragged ? select(is_equal(weight, 0), zero_like(seen), seen) : seen) * weight;
  };
  // One loop adds a few terms, and more are a reduction.
  if (constexpr std::int64_t most_in_turn = 4; taps > most_in_turn)
    return reshape(reduce(Op::Sum, reshape(weighted(index, weights), shape.inserted(axis + 1, taps)), {axis + 1}),
                   shape);
  Value total;
  for (std::int64_t tap = 0; tap < taps; ++tap) {
    const Value at = slice(index, 1, tap, 1);
    const Value term = weighted(at, slice(weights, 1, tap, 1));
    total = total ? total + term : term;
  }
  return total;
}

}  // namespace warmfuse::ops
