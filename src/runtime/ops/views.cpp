#include <fmt/ranges.h>

#include <algorithm>

#include "ir/layout.h"
#include "runtime/ops/common.h"
#include "runtime/record/alias.h"
#include "warmfuse/ops/layout.h"

namespace warmfuse {

using namespace ops;
using runtime::view_of;

namespace {

/// `wanted` with its -1, if it has one, replaced so that it holds as many elements as `from`.
Shape infer_sizes(std::string_view op, const Shape& from, const Shape& wanted) {
  Shape result = wanted;
  std::int64_t* unknown = std::ranges::find(result, -1);
  if (unknown != result.end()) {
    if (std::ranges::count(result, -1) > 1) fail("{}: only one size of {} may be -1", op, wanted);
    *unknown = 1;
    check_shape(op, result);
    if (result.numel() == 0) fail("{}: cannot infer the -1 of {}, which has a size of 0", op, wanted);
    *unknown = from.numel() / result.numel();
  }
  check_shape(op, result);
  if (result.numel() != from.numel()) {
    fail("{}: cannot make {} from {}, which has {} elements", op, wanted, from, from.numel());
  }
  return result;
}

Tensor reshaped(std::string_view op, const Tensor& x, const Shape& shape) {
  return view_of(op, x, {.op = Op::Reshape, .shape = shape});
}

Tensor reshaped_or_copied(std::string_view op, const Tensor& x, const Shape& shape) {
  if (runtime::reshapes_in_place(x, shape)) return reshaped(op, x, shape);
  return compute_contiguous([&] { return reshape(value_of(op, x), shape); });
}

Tensor permuted_view(std::string_view op, const Tensor& x, const Shape& order) {
  return view_of(op, x, {.op = Op::Permute, .shape = ir::permuted(x.shape(), order), .attrs = ir::attr::Order{order}});
}

Tensor sliced(std::string_view op, const Tensor& x, std::int64_t axis, std::int64_t start, std::int64_t length,
              std::int64_t step = 1) {
  // A step that is never taken must not overflow a stride.
  return view_of(op, x,
                 {.op = Op::Slice,
                  .shape = x.shape().with(axis, length),
                  .attrs = ir::attr::Slice{axis, start, length > 1 ? step : 1}});
}

Tensor selected(std::string_view op, const Tensor& x, std::int64_t axis, std::int64_t position) {
  return view_of(op, x,
                 {.op = Op::Slice, .shape = x.shape().erased(axis), .attrs = ir::attr::Slice{axis, position, 0}});
}

/// The dimensions from `first` to `last`, both included, replaced by `middle`.
Shape spliced(const Shape& shape, std::int64_t first, std::int64_t last, const Shape& middle) {
  Shape result(std::span(shape.begin(), shape.begin() + first));
  for (const std::int64_t size : middle) result.push_back(size);
  for (std::int64_t axis = last + 1; axis < shape.size(); ++axis) result.push_back(shape[axis]);
  return result;
}

std::int64_t divide_rounding_up(std::int64_t a, std::int64_t b) { return a == 0 ? 0 : (a - 1) / b + 1; }

Tensors cut(std::string_view op, const Tensor& x, std::int64_t axis, const std::vector<std::int64_t>& sizes) {
  return record([&] {
    Tensors parts;
    parts.reserve(sizes.size());
    std::int64_t start = 0;
    for (const std::int64_t size : sizes) {
      parts.push_back(sliced(op, x, axis, start, size));
      start += size;
    }
    return parts;
  });
}

/// `count` parts of `size`, but for the last, which takes what is left.
Tensors cut_evenly(std::string_view op, const Tensor& x, std::int64_t axis, std::int64_t count, std::int64_t size) {
  std::vector<std::int64_t> sizes(static_cast<std::size_t>(count), size);
  sizes.back() = x.shape()[axis] - (count - 1) * size;
  return cut(op, x, axis, sizes);
}

}  // namespace

Tensor reshape(const Tensor& x, const Shape& shape) {
  return reshaped_or_copied("reshape", x, infer_sizes("reshape", shape_of("reshape", x), shape));
}

Tensor view(const Tensor& x, const Shape& shape) {
  return reshaped("view", x, infer_sizes("view", shape_of("view", x), shape));
}

Tensor flatten(const Tensor& x, std::int64_t start_dim, std::int64_t end_dim) {
  const Shape shape = shape_of("flatten", x).empty() ? Shape{1} : x.shape();
  const std::int64_t first = axis_of("flatten", shape, start_dim);
  const std::int64_t last = axis_of("flatten", shape, end_dim);
  if (first > last) fail("flatten: start_dim {} comes after end_dim {} in {}", start_dim, end_dim, shape);
  if (first == last && x.dim() > 0) return x;
  return reshaped_or_copied("flatten", x, spliced(shape, first, last, {shape.product(first, last + 1)}));
}

Tensor unflatten(const Tensor& x, std::int64_t dim, const Shape& sizes) {
  const Shape& shape = shape_of("unflatten", x);
  const std::int64_t axis = axis_of("unflatten", shape, dim);
  if (sizes.empty() || shape.size() + sizes.size() - 1 > max_rank) {
    fail("unflatten: cannot split a dimension of {} into {}: the result must have {} to {} dimensions", shape, sizes,
         shape.size(), max_rank);
  }
  const Shape result = spliced(shape, axis, axis, infer_sizes("unflatten", {shape[axis]}, sizes));
  check_shape("unflatten", result);
  return reshaped("unflatten", x, result);
}

Tensor squeeze(const Tensor& x, const Dims& dims) {
  Shape shape = shape_of("squeeze", x);
  const Shape axes = axes_of("squeeze", shape, dims);
  for (int i = axes.size() - 1; i >= 0; --i) {
    if (shape[axes[i]] == 1) shape = shape.erased(axes[i]);
  }
  return reshaped("squeeze", x, shape);
}

Tensor unsqueeze(const Tensor& x, std::int64_t dim) {
  const Shape& shape = shape_of("unsqueeze", x);
  return reshaped("unsqueeze", x, shape.inserted(new_axis_of("unsqueeze", shape, dim), 1));
}

Tensor permute(const Tensor& x, const Shape& dims) {
  const Shape& shape = shape_of("permute", x);
  if (dims.size() != shape.size()) fail("permute: {} does not list each dimension of {}", dims, shape);
  axes_of("permute", shape, dims);  // Refuses repeats.
  Shape order;
  for (const std::int64_t dim : dims) order.push_back(axis_of("permute", shape, dim));
  return permuted_view("permute", x, order);
}

Tensor transpose(const Tensor& x, std::int64_t dim0, std::int64_t dim1) {
  const Shape& shape = shape_of("transpose", x);
  const Shape first = axes_of("transpose", shape, dim0);
  const Shape second = axes_of("transpose", shape, dim1);
  Shape order = axes_of("transpose", shape, {});
  if (!shape.empty()) std::swap(order[first[0]], order[second[0]]);
  return permuted_view("transpose", x, order);
}

Tensor t(const Tensor& x) {
  if (shape_of("t", x).size() > 2) fail("t: needs at most 2 dimensions, got {}; use transpose", x.shape());
  return transpose(x, 0, -1);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  const Shape& from = shape_of("expand", x);
  Shape result = shape;
  const int added = shape.size() - from.size();
  for (int axis = 0; added >= 0 && axis < from.size(); ++axis) {
    if (result[added + axis] == -1) result[added + axis] = from[axis];
  }
  check_shape("expand", result);
  if (!broadcasts_to(from, result)) fail("expand: cannot broadcast {} to {}", from, shape);
  return view_of("expand", x, {.op = Op::Broadcast, .shape = result});
}

Tensor slice(const Tensor& x, std::int64_t dim, std::int64_t start, std::int64_t end, std::int64_t step) {
  const Shape& shape = shape_of("slice", x);
  const std::int64_t axis = axis_of("slice", shape, dim);
  if (step < 1) fail("slice: the step {} must be positive; use flip to reverse", step);
  const std::int64_t first = clip_bound(start, shape[axis]);
  const std::int64_t length = divide_rounding_up(std::max(clip_bound(end, shape[axis]), first) - first, step);
  return sliced("slice", x, axis, first, length, step);
}

Tensor narrow(const Tensor& x, std::int64_t dim, std::int64_t start, std::int64_t length) {
  const Shape& shape = shape_of("narrow", x);
  const std::int64_t axis = axis_of("narrow", shape, dim);
  const std::int64_t first = start < 0 ? start + shape[axis] : start;
  if (first < 0 || length < 0 || length > shape[axis] - first) {
    fail("narrow: {} elements from {} do not lie within dimension {} of {}", length, start, dim, shape);
  }
  return sliced("narrow", x, axis, first, length);
}

Tensor select(const Tensor& x, std::int64_t dim, std::int64_t index) {
  const Shape& shape = shape_of("select", x);
  const std::int64_t axis = axis_of("select", shape, dim);
  if (index < -shape[axis] || index >= shape[axis]) {
    fail("select: index {} is out of range for dimension {} of {}", index, dim, shape);
  }
  return selected("select", x, axis, index < 0 ? index + shape[axis] : index);
}

Tensors split(const Tensor& x, std::int64_t size, std::int64_t dim) {
  const Shape& shape = shape_of("split", x);
  const std::int64_t axis = axis_of("split", shape, dim);
  if (size < 0 || (size == 0 && shape[axis] > 0)) fail("split: cannot cut {} into parts of size {}", shape, size);
  return cut_evenly("split", x, axis, std::max<std::int64_t>(divide_rounding_up(shape[axis], size), 1), size);
}

Tensors split_with_sizes(const Tensor& x, const std::vector<std::int64_t>& sizes, std::int64_t dim) {
  const Shape& shape = shape_of("split_with_sizes", x);
  const std::int64_t axis = axis_of("split_with_sizes", shape, dim);
  std::int64_t left = shape[axis];
  for (const std::int64_t size : sizes) left = size >= 0 && size <= left ? left - size : -1;
  if (left != 0)
    fail("split_with_sizes: [{}] do not add up to dimension {} of {}", fmt::to_string(fmt::join(sizes, ", ")), dim,
         shape);
  return cut("split_with_sizes", x, axis, sizes);
}

Tensors chunk(const Tensor& x, std::int64_t chunks, std::int64_t dim) {
  const Shape& shape = shape_of("chunk", x);
  const std::int64_t axis = axis_of("chunk", shape, dim);
  if (chunks < 1) fail("chunk: cannot cut {} into {} chunks", shape, chunks);
  const std::int64_t size = divide_rounding_up(shape[axis], chunks);
  return cut_evenly("chunk", x, axis, size == 0 ? chunks : divide_rounding_up(shape[axis], size), size);
}

Tensors unbind(const Tensor& x, std::int64_t dim) {
  const std::int64_t axis = axis_of("unbind", shape_of("unbind", x), dim);
  const std::int64_t count = x.shape()[axis];
  return record([&] {
    Tensors parts;
    parts.reserve(static_cast<std::size_t>(count));
    for (std::int64_t i = 0; i < count; ++i) parts.push_back(selected("unbind", x, axis, i));
    return parts;
  });
}

}  // namespace warmfuse
