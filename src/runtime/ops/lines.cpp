#include "runtime/ops/lines.h"

#include <algorithm>
#include <array>

namespace warmfuse::ops {
namespace {

/// `running` along the middle of three axes. Neighbours are combined in pairs, whose own running results are those of
/// the odd positions. Each even position then follows from the one before it.
Value run_in_pairs(Value x, Combine combine, Value keys, Scalar identity) {
  const Shape shape = x.shape();
  if (shape[1] < 2) return x;
  const auto every_other = [](Value v, std::int64_t first, std::int64_t count) {
    return v ? slice(v, 1, first, count, 2) : v;
  };
  const auto continued = [&](Value earlier, std::int64_t first) {
    const std::int64_t count = earlier.shape()[1];
    if (keys) {
      const Value goes_on = call(Op::Equal, every_other(keys, first - 1, count), every_other(keys, first, count));
      earlier = select(goes_on, earlier, constant_like(earlier, identity));
    }
    return combine(earlier, every_other(x, first, count));
  };
  const std::int64_t pairs = shape[1] / 2;
  const Value odd =
      run_in_pairs(continued(every_other(x, 0, pairs), 1), combine, every_other(keys, 1, pairs), identity);
  Value even = slice(x, 1, 0, 1);
  if (shape[1] > 2) even = concat(std::array{even, continued(slice(odd, 1, 0, (shape[1] - 1) / 2), 2)}, 1);
  const Value woven = reshape(concat(std::array{slice(even, 1, 0, pairs), odd}, 2), shape.with(1, 2 * pairs));
  return shape[1] % 2 == 0 ? woven : concat(std::array{woven, slice(even, 1, pairs, 1)}, 1);
}

}  // namespace

Shape reduced_shape(Shape shape, const Shape& axes, bool keepdim) {
  for (int i = axes.size() - 1; i >= 0; --i) shape = keepdim ? shape.with(axes[i], 1) : shape.erased(axes[i]);
  return shape;
}

Value as_lines(Value x, const Shape& axes) {
  const Shape shape = x.shape();
  Shape order = reduced_shape(axes_of("reduce", shape, {}), axes, false);
  const std::int64_t lines = count_over(shape, order);
  for (const std::int64_t axis : axes) order.push_back(axis);
  return reshape(permute(x, order), {lines, count_over(shape, axes)});
}

Value comparable(Value x) { return cast(x, std::max(widened(x.dtype()), DType::Int32)); }

Value log_add_exp(Value a, Value b) {
  const Value rises = call(Op::Less, a, b);
  const Value high = select(rises, b, a);
  const Value same_infinity = call(Op::And, call(Op::Equal, a, b), is_infinite(a));
  return high + call(Op::Log1p, call(Op::Exp, select(same_infinity, zero_like(a), select(rises, a, b) - high)));
}

Value running(Value x, std::int64_t axis, Combine combine, Value keys, Scalar identity) {
  const Shape shape = x.shape();
  if (shape.numel() == 0) return x;
  const Shape three = {shape.product(0, axis), shape[axis], shape.product(axis + 1, shape.size())};
  return reshape(run_in_pairs(reshape(x, three), combine, keys ? reshape(keys, three) : keys, identity), shape);
}

}  // namespace warmfuse::ops
