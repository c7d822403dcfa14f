#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/ops/common.h"
#include "runtime/ops/indices.h"
#include "runtime/record/alias.h"
#include "support/element.h"
#include "warmfuse/ops/layout.h"

namespace warmfuse {

using namespace ops;

namespace {

/// The tensors' values in their common dtype.
std::vector<Value> promoted_values(std::string_view op, const Tensors& tensors) {
  if (tensors.empty()) fail("{}: needs at least one tensor", op);
  std::vector<Value> values;
  values.reserve(tensors.size());
  DType dtype = DType::Bool;
  for (const Tensor& tensor : tensors) dtype = promote_types(dtype, values.emplace_back(value_of(op, tensor)).dtype());
  for (Value& value : values) value = cast(value, dtype);
  return values;
}

/// Stretches one axis `count` times: as whole copies, or with each element repeated in place.
Value repeat_axis(std::string_view op, Value x, std::int64_t axis, std::int64_t count, bool interleave) {
  if (count < 0) fail("{}: cannot repeat {} times", op, count);
  if (count == 1) return x;
  const Shape shape = x.shape();
  const std::int64_t split = interleave ? axis + 1 : axis;
  const Shape copies = {shape.product(0, split), count, shape.product(split, shape.size())};
  check_shape(op, copies);
  check_shape(op, {shape[axis], count});
  const Shape result = shape.with(axis, shape[axis] * count);
  check_shape(op, result);
  return reshape(broadcast(reshape(x, copies.with(1, 1)), copies), result);
}

}  // namespace

Value ops::pad_axis(Value x, std::int64_t axis, std::int64_t before, std::int64_t after, Scalar fill) {
  if (before == 0 && after == 0) return x;
  const auto margin = [&](std::int64_t size) {
    const Shape shape = x.shape().with(axis, size);
    // Zeros are constants, so that a convolution can take them for its own padding.
    return encode(fill, x.dtype()) == 0 ? builder().constant(0, x.dtype(), shape)
                                        : runtime_scalar(fill, x.dtype(), shape);
  };
  std::vector<Value> parts;
  if (before > 0) parts.push_back(margin(before));
  parts.push_back(x);
  if (after > 0) parts.push_back(margin(after));
  return concat(parts, axis);
}

Tensor clone(const Tensor& x) {
  return compute([&] { return call(Op::Copy, value_of("clone", x)); });
}

Tensor contiguous(const Tensor& x) {
  shape_of("contiguous", x);
  return x.is_contiguous() ? x : runtime::as_contiguous(clone(x));
}

Tensor flip(const Tensor& x, const Dims& dims) {
  return compute([&] {
    Value v = value_of("flip", x);
    const Shape shape = v.shape();
    if (dims.empty()) return v;
    for (const std::int64_t axis : axes_of("flip", shape, dims)) {
      if (shape[axis] > 1) v = slice(v, axis, shape[axis] - 1, shape[axis], -1);
    }
    return v;
  });
}

Tensor roll(const Tensor& x, std::int64_t shift, std::int64_t dim) {
  return compute_contiguous([&] {
    const Value v = value_of("roll", x);
    const std::int64_t axis = axis_of("roll", v.shape(), dim);
    const std::int64_t size = v.shape()[axis];
    if (size == 0 || shift % size == 0) return v;
    const std::int64_t moved = (shift % size + size) % size;
    const std::array parts = {slice(v, axis, size - moved, moved), slice(v, axis, 0, size - moved)};
    return concat(parts, axis);
  });
}

Tensor cat(const Tensors& tensors, std::int64_t dim) {
  return compute_contiguous([&] {
    std::vector<Value> parts = promoted_values("cat", tensors);
    // As in PyTorch, an empty vector goes with any shape. Loops start from one.
    const auto is_blank = [](Value part) { return part.shape() == Shape{0}; };
    if (std::ranges::all_of(parts, is_blank)) return concat(parts, 0);
    std::erase_if(parts, is_blank);
    const Shape first = parts[0].shape();
    const std::int64_t axis = axis_of("cat", first, dim);
    Shape result = first.with(axis, 0);
    for (const Value& part : parts) {
      const Shape shape = part.shape();
      if (shape.size() != first.size() || shape.with(axis, first[axis]) != first) {
        fail("cat: cannot join {} and {} along dimension {}: the other sizes differ", first, shape, dim);
      }
      result[axis] += shape[axis];
      check_shape("cat", result);
    }
    return concat(parts, axis);
  });
}

Tensor stack(const Tensors& tensors, std::int64_t dim) {
  return compute([&] {
    std::vector<Value> parts = promoted_values("stack", tensors);
    const Shape first = parts[0].shape();
    const std::int64_t axis = new_axis_of("stack", first, dim);
    check_shape("stack", first.inserted(axis, std::ssize(parts)));
    for (Value& part : parts) {
      if (part.shape() != first) fail("stack: shapes {} and {} differ", first, part.shape());
      part = reshape(part, first.inserted(axis, 1));
    }
    return concat(parts, axis);
  });
}

Tensor pad(const Tensor& x, const std::vector<std::int64_t>& widths, Scalar value) {
  return compute_contiguous([&] {
    Value v = value_of("pad", x);
    const Shape shape = v.shape();
    if (widths.size() % 2 != 0 || std::ssize(widths) / 2 > shape.size()) {
      fail("pad: [{}] must hold pairs of widths, at most one for each dimension of {}",
           fmt::to_string(fmt::join(widths, ", ")), shape);
    }
    check_fits("pad", value, v.dtype());
    std::int64_t axis = shape.size() - 1;
    for (std::size_t i = 0; i < widths.size(); i += 2, --axis) {
      const std::int64_t crop_before = std::min<std::int64_t>(widths[i], 0);
      const std::int64_t crop_after = std::min<std::int64_t>(widths[i + 1], 0);
      if (crop_before < -shape[axis] || crop_after < -(shape[axis] + crop_before)) {
        fail("pad: widths {} and {} crop more than dimension {} of {} holds", widths[i], widths[i + 1], axis, shape);
      }
      const std::int64_t kept = shape[axis] + crop_before + crop_after;
      const std::int64_t before = widths[i] - crop_before;
      const std::int64_t after = widths[i + 1] - crop_after;
      check_shape("pad", v.shape().with(axis, std::max(before, after)));  // So the sum below cannot overflow.
      check_shape("pad", v.shape().with(axis, before + kept + after));
      v = pad_axis(slice(v, axis, -crop_before, kept), axis, before, after, value);
    }
    return v;
  });
}

Tensor repeat(const Tensor& x, const Shape& repeats) {
  return compute_contiguous([&] {
    Value v = value_of("repeat", x);
    Shape shape = v.shape();
    if (repeats.size() < shape.size()) fail("repeat: {} needs a count for each dimension of {}", repeats, shape);
    while (shape.size() < repeats.size()) shape = shape.inserted(0, 1);
    v = reshape(v, shape);
    for (int axis = shape.size() - 1; axis >= 0; --axis) v = repeat_axis("repeat", v, axis, repeats[axis], false);
    return v;
  });
}

Tensor repeat_interleave(const Tensor& x, std::int64_t repeats, std::int64_t dim) {
  constexpr std::string_view op = "repeat_interleave";
  return compute_contiguous([&] {
    const Value v = value_of(op, x);
    return repeat_axis(op, v, axis_of(op, v.shape(), dim), repeats, true);
  });
}

Tensor repeat_interleave(const Tensor& x, const Tensor& repeats, std::int64_t dim,
                         std::optional<std::int64_t> output_size) {
  constexpr std::string_view op = "repeat_interleave";
  const std::int64_t axis = axis_of(op, shape_of(op, x), dim);
  const Shape each = {x.shape()[axis]};
  if (!broadcasts_to(shape_of(op, repeats), each))
    fail("{}: the repeats {} do not fit dimension {} of {}", op, repeats.shape(), dim, x.shape());
  const auto counts = [&] {
    const Value given = broadcast(cast(index_value(op, repeats), DType::Int64), each);
    require("repeat_interleave: a count is negative", call(Op::LessEqual, zero_like(given), given));
    return given;
  };
  const std::int64_t total =
      output_size ? *output_size : compute([&] { return sum_all(counts()); }).item<std::int64_t>();
  const Shape result = x.shape().with(axis, total);
  check_shape(op, result);
  return compute_contiguous([&] {
    const Value given = counts();
    const Value all = sum_all(given);
    require("repeat_interleave: output_size is not the sum of the repeats",
            call(Op::Equal, all, scalar_like(all, total)));
    // An element comes from the position that is the number of runs which have ended by then.
    const Value ends = check_index(ir::intern(op), cumsum(given, 0), total + 1);
    const Value ended =
        cumsum(scatter_add(builder().constant(0, DType::Int64, {total + 1}), ends, one_like(ends), 0), 0);
    const Value sources = check_index(ir::intern(op), slice(ended, 0, 0, total), each[0]);
    return gather(value_of(op, x), spread(sources, result, axis), axis);
  });
}

}  // namespace warmfuse
