#include "warmfuse/ops/arrangement.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "runtime/ops/common.h"
#include "runtime/ops/indices.h"
#include "runtime/ops/lines.h"
#include "runtime/tensor/tensor_impl.h"
#include "warmfuse/ops.h"

namespace warmfuse {

using namespace ops;

namespace {

Tensors each_of(const Tensors& tensors, FunctionRef<Tensor(const Tensor&)> function) {
  Tensors results;
  results.reserve(tensors.size());
  for (const Tensor& tensor : tensors) results.push_back(function(tensor));
  return results;
}

Tensor with_rank(std::string_view op, const Tensor& x, int rank) {
  return shape_of(op, x).size() >= rank ? x : with_rank(op, x.unsqueeze(x.dim() == 2 ? 2 : 0), rank);
}

}  // namespace

Tensor movedim(const Tensor& x, const Dims& source, const Dims& destination) {
  constexpr std::string_view op = "movedim";
  const Shape& shape = shape_of(op, x);
  if (source.size() != destination.size()) fail("{}: cannot move {} to {}", op, Shape(source), Shape(destination));
  const Shape moved = axes_of(op, shape, source);
  const Shape places = axes_of(op, shape, destination);
  if (source.empty() || shape.empty()) return x.view(shape);
  Shape order = reduced_shape(axes_of(op, shape, {}), moved, false);
  for (const std::int64_t place : places) {
    const auto is_there = [&](std::int64_t dim) { return axis_of(op, shape, dim) == place; };
    order = order.inserted(place, source[std::ranges::find_if(destination, is_there) - destination.begin()]);
  }
  return permute(x, order);
}

Tensor diagonal(const Tensor& x, std::int64_t offset, std::int64_t dim1, std::int64_t dim2) {
  constexpr std::string_view op = "diagonal";
  const Shape shape = shape_of(op, x);
  const std::int64_t rows = shape[axis_of(op, shape, dim1)];
  const std::int64_t columns = shape[axis_of(op, shape, dim2)];
  const Shape others = reduced_shape(shape, axes_of(op, shape, {dim1, dim2}), false);
  offset = std::clamp(offset, -rows, columns);
  const std::int64_t length = offset < 0 ? std::min(rows + offset, columns) : std::min(rows, columns - offset);
  const std::int64_t start = length == 0 ? 0 : offset < 0 ? -offset * columns : offset;
  const Tensor flat = movedim(x, {dim1, dim2}, {-2, -1}).view(others.inserted(others.size(), rows * columns));
  return flat.slice(-1, start, start + length * (columns + 1), columns + 1);
}

Tensors tensor_split(const Tensor& x, std::int64_t sections, std::int64_t dim) {
  const std::int64_t size = shape_of("tensor_split", x)[axis_of("tensor_split", x.shape(), dim)];
  if (sections < 1) fail("tensor_split: cannot cut {} into {} sections", x.shape(), sections);
  std::vector<std::int64_t> sizes(static_cast<std::size_t>(sections), size / sections);
  std::fill_n(sizes.begin(), size % sections, size / sections + 1);
  return split_with_sizes(x, sizes, dim);
}

Tensors tensor_split(const Tensor& x, const std::vector<std::int64_t>& indices, std::int64_t dim) {
  axis_of("tensor_split", shape_of("tensor_split", x), dim);
  return record([&] {
    Tensors parts;
    for (std::size_t i = 0; i <= indices.size(); ++i)
      parts.push_back(x.slice(dim, i == 0 ? 0 : indices[i - 1], i == indices.size() ? to_end : indices[i]));
    return parts;
  });
}

Tensors broadcast_tensors(const Tensors& tensors) {
  constexpr std::string_view op = "broadcast_tensors";
  Shape shape;
  for (const Tensor& tensor : tensors) shape = broadcast_shapes(op, shape, shape_of(op, tensor));
  return each_of(tensors,
                 [&](const Tensor& tensor) { return tensor.shape() == shape ? tensor : tensor.expand(shape); });
}

Tensors meshgrid(const Tensors& vectors, bool xy) {
  const auto count = static_cast<int>(vectors.size());
  if (count < 1 || count > max_rank) fail("meshgrid: needs 1 to {} vectors, got {}", max_rank, count);
  Tensors lines;
  for (int i = 0; i < count; ++i) {
    if (shape_of("meshgrid", vectors[i]).size() > 1) fail("meshgrid: needs vectors, got {}", vectors[i].shape());
    lines.push_back(
        vectors[i].view(Shape::filled(count, 1).with(xy && count > 1 && i < 2 ? 1 - i : i, vectors[i].numel())));
  }
  return broadcast_tensors(lines);
}

Tensor atleast_1d(const Tensor& x) { return with_rank("atleast_1d", x, 1); }
Tensor atleast_2d(const Tensor& x) { return with_rank("atleast_2d", x, 2); }
Tensor atleast_3d(const Tensor& x) { return with_rank("atleast_3d", x, 3); }

Tensor Tensor::unfold(std::int64_t dim, std::int64_t length, std::int64_t step) const {
  const Tensor line = with_rank("unfold", *this, 1);
  const std::int64_t axis = axis_of("unfold", line.shape(), dim);
  const std::int64_t extent = line.size(axis);
  if (length < 0 || length > extent || step < 1)
    fail("unfold: cannot take windows of {} elements, {} apart, from dimension {} of {}", length, step, dim, shape());
  if (shape().empty()) return line.slice(0, 0, length);
  const std::int64_t count = (extent - length) / step + 1;
  const std::int64_t pitch = count == 1 ? length : step;
  if (pitch >= length && count * pitch <= extent)
    return line.narrow(axis, 0, count * pitch)
        .unflatten(axis, {count, pitch})
        .narrow(axis + 1, 0, length)
        .movedim(axis + 1, -1);
  const Shape windows = shape().with(axis, count).inserted(axis + 1, length);
  check_shape("unfold", windows);
  const Tensor copy = compute([&] {
    const Value starts = positions({count, length}, 0);
    const Value places = starts * scalar_like(starts, step) + positions({count, length}, 1);
    const Value list = spread(ir::reshape(places, {count * length}), shape().with(axis, count * length), axis);
    return ir::reshape(ir::gather(value_of("unfold", *this), list, axis), windows);
  });
  copy.impl()->storage->unwritable = "these windows from unfold, which are a copy";
  return copy.movedim(axis + 1, -1);
}

Tensor hstack(const Tensors& tensors) {
  const Tensors parts = each_of(tensors, std::ref(atleast_1d));
  return cat(parts, !parts.empty() && parts[0].dim() > 1 ? 1 : 0);
}

Tensor vstack(const Tensors& tensors) { return cat(each_of(tensors, std::ref(atleast_2d)), 0); }
Tensor dstack(const Tensors& tensors) { return cat(each_of(tensors, std::ref(atleast_3d)), 2); }

Tensor column_stack(const Tensors& tensors) {
  const auto as_columns = [](const Tensor& x) {
    return shape_of("column_stack", x).size() < 2 ? x.view({x.numel(), 1}) : x;
  };
  return cat(each_of(tensors, as_columns), 1);
}

Tensor tile(const Tensor& x, const Shape& repeats) {
  return repeats.size() < shape_of("tile", x).size() ? tile(x, repeats.inserted(0, 1)) : repeat(x, repeats);
}

Tensor rot90(const Tensor& x, std::int64_t k, const Shape& dims) {
  if (dims.size() != 2 || axes_of("rot90", shape_of("rot90", x), dims).size() != 2)
    fail("rot90: {} must name two dimensions of {}", dims, x.shape());
  const std::int64_t turns = (k % 4 + 4) % 4;
  if (turns % 2 == 0) return turns == 0 ? clone(x) : flip(x, dims);
  return flip(x, dims[turns == 1 ? 1 : 0]).transpose(dims[0], dims[1]);
}

Tensor diag_embed(const Tensor& x, std::int64_t offset, std::int64_t dim1, std::int64_t dim2) {
  constexpr std::string_view op = "diag_embed";
  const std::int64_t last = axis_of(op, shape_of(op, x), -1);
  const std::int64_t margin = std::abs(std::clamp(offset, -to_end / 2, to_end / 2));
  const std::int64_t side = x.size(last) + margin;
  const Shape shape = x.shape().with(last, side).inserted(new_axis_of(op, x.shape(), -1), side);
  check_shape(op, shape);
  const Tensor matrices = compute_contiguous([&] {
    // Each row's element, which the row holds in one column.
    const Value padded = pad_axis(value_of(op, x), last, offset < 0 ? margin : 0, offset < 0 ? 0 : margin, 0);
    const Value rows = broadcast(reshape(padded, shape.with(-1, 1)), shape);
    const Value column = positions(shape, last + 1);
    return select(call(Op::Equal, column - positions(shape, last), scalar_like(column, offset)), rows, zero_like(rows));
  });
  return movedim(matrices, {-2, -1}, {dim1, dim2}).contiguous();
}

Tensor diag(const Tensor& x, std::int64_t offset) {
  if (shape_of("diag", x).empty() || x.dim() > 2) fail("diag: needs a vector or a matrix, got {}", x.shape());
  return record([&] { return x.dim() == 1 ? diag_embed(x, offset) : diagonal(x, offset).clone(); });
}

Tensor block_diag(const Tensors& matrices) {
  if (matrices.empty()) return zeros({1, 0});
  return record([&] {
    const Tensors blocks = each_of(matrices, std::ref(atleast_2d));
    std::int64_t before = 0;
    std::int64_t after = 0;
    for (const Tensor& block : blocks) after += block.size(1);
    const auto widened_block = [&](const Tensor& block) {
      if (block.dim() > 2) fail("block_diag: needs matrices, got {}", block.shape());
      after -= block.size(1);
      return pad(block, {std::exchange(before, before + block.size(1)), after});
    };
    return cat(each_of(blocks, widened_block), 0);
  });
}

Tensor cartesian_prod(const Tensors& vectors) {
  return record([&] {
    const Tensors grids = meshgrid(vectors);
    return grids.size() == 1 ? grids[0] : stack(grids, -1).view({grids[0].numel(), std::ssize(grids)});
  });
}

Tensor sum_to_size(const Tensor& x, const Shape& shape) {
  if (!broadcasts_to(shape, shape_of("sum_to_size", x)))
    fail("sum_to_size: {} does not broadcast to {}", shape, x.shape());
  Dims dims;
  for (int dim = -x.dim(); dim < 0; ++dim) {
    if (-dim > shape.size() || shape[dim] != x.size(dim)) dims.push_back(dim);
  }
  return dims.empty() ? x : record([&] { return sum(x, dims).view(shape); });
}

}  // namespace warmfuse
