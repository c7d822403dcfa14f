#include "warmfuse/ops/indexing.h"

#include <algorithm>
#include <vector>

#include "runtime/gradient/gradient.h"
#include "runtime/ops/common.h"
#include "runtime/ops/indices.h"

namespace warmfuse {

using namespace ops;

namespace {

/// The first `count` elements of `x` in sorted order; all of them without a count.
ValuesAndIndices sorted(std::string_view op, const Tensor& x, std::int64_t dim, bool descending,
                        std::optional<std::int64_t> count) {
  return record([&] {
    const Value v = at_least_1d(value_of(op, x));
    const std::int64_t axis = axis_of(op, v.shape(), dim);
    const std::int64_t size = v.shape()[axis];
    const std::int64_t taken = count.value_or(size);
    if (taken < 0 || taken > size)
      fail("{}: cannot take {} elements from dimension {} of {}", op, taken, dim, x.shape());
    const Value order = slice(argsort(detach(v), axis, descending), axis, 0, taken);
    const Shape shape = x.dim() == 0 && taken == 1 ? Shape() : order.shape();
    return ValuesAndIndices{.values = tensor_of(reshape(gather(v, order, axis), shape)),
                            .indices = tensor_of(reshape(order, shape))};
  });
}

/// 1 for each element of `x`, broadcast to `shape` and flattened, that is not 0.
Value flat_flags(Value x, const Shape& shape) {
  return reshape(cast(broadcast(truth(x), shape), DType::Int64), {shape.numel()});
}

std::int64_t read_count(std::string_view op, const Tensor& x, const Shape& shape) {
  return compute([&] { return sum_all(flat_flags(value_of(op, x), shape)); }).item<std::int64_t>();
}

/// The positions of the `count` set flags. Each is added to the slot of its rank; the others add 0 to slot 0.
Value set_positions(Value flags, std::int64_t count) {
  const Value slots = builder().constant(0, DType::Int64, {count});
  if (count == 0) return slots;
  const Value rank = (cumsum(flags, 0) - 1.0) * flags;
  return scatter_add(slots, rank, builder().iota(flags.shape()) * flags, 0);
}

}  // namespace

Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index) {
  return compute([&] {
    const Value v = at_least_1d(value_of("gather", x));
    const Value wanted = at_least_1d(index_value("gather", index));
    const std::int64_t axis = axis_of("gather", v.shape(), dim);
    if (index.numel() == 0) return reshape(slice(v, axis, 0, 0), index.shape());  // It may have any rank.
    check_index_fits("gather", wanted.shape(), "input", v.shape(), axis);
    const std::int64_t size = v.shape()[axis];
    const Value checked = check_index(ir::intern("gather"), wanted, size);
    return reshape(gather(crop(v, wanted.shape().with(axis, size)), checked, axis), index.shape());
  });
}

Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index) {
  constexpr std::string_view op = "index_select";
  return compute([&] {
    const Value v = at_least_1d(value_of(op, x));
    const Value list = index_list(op, index);
    const std::int64_t axis = axis_of(op, v.shape(), dim);
    const Shape result = v.shape().with(axis, list.shape()[0]);
    check_shape(op, result);
    if (x.dim() == 0 && result[0] != 1) fail("{}: a 0-d tensor takes one index, got {}", op, result[0]);
    const Value found = gather(v, spread(check_index(ir::intern(op), list, v.shape()[axis]), result, axis), axis);
    return x.dim() == 0 ? reshape(found, {}) : found;
  });
}

Tensor take(const Tensor& x, const Tensor& index) {
  return compute([&] {
    const Value v = value_of("take", x);
    const Value wanted = check_position("take", index_value("take", index), x.numel());
    return reshape(gather(reshape(v, {x.numel()}), reshape(wanted, {index.numel()}), 0), index.shape());
  });
}

Tensor take_along_dim(const Tensor& x, const Tensor& index, std::optional<std::int64_t> dim) {
  constexpr std::string_view op = "take_along_dim";
  return compute([&] {
    const auto laid_out = [&](Value v) { return dim ? v : reshape(v, {v.shape().numel()}); };
    const Value v = laid_out(value_of(op, x));
    const Value wanted = laid_out(index_value(op, index));
    if (v.rank() != wanted.rank())
      fail("{}: the index {} must have as many dimensions as {}", op, wanted.shape(), v.shape());
    const std::int64_t axis = axis_of(op, v.shape(), dim.value_or(0));
    const std::int64_t size = v.shape()[axis];
    const Shape result = broadcast_shapes(op, v.shape().with(axis, 1), wanted.shape());
    return gather(broadcast(v, result.with(axis, size)), broadcast(check_position(op, wanted, size), result), axis);
  });
}

Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<std::int64_t> padding_idx, bool sparse) {
  constexpr std::string_view op = "embedding";
  return compute([&] {
    const Value given = index_value(op, indices);
    const Value table = value_of(op, weight);
    if (table.rank() != 2) fail("{}: the weight must be a matrix, got {}", op, table.shape());
    const std::int64_t count = table.shape()[0];
    if (padding_idx && (*padding_idx < -count || *padding_idx >= count)) {
      fail("{}: padding_idx {} is out of range for {} rows", op, *padding_idx, count);
    }
    const Shape result = given.shape().inserted(new_axis_of(op, given.shape(), -1), table.shape()[1]);
    check_shape(op, result);

    const Value checked = check_index(ir::intern(op), given, count);
    const Value index = spread(checked, {indices.numel(), result.back()}, 0);
    if (sparse && builder().tracking && weight.impl()->edge.is_leaf()) {
      Value ids = reshape(checked, {indices.numel(), 1});
      if (padding_idx) {
        const Value is_padding = call(Op::Equal, ids, scalar_like(ids, (*padding_idx + count) % count));
        ids = select(is_padding, constant_like(ids, -1), ids);
      }
      return reshape(runtime::table_rows(gather(detach(table), index, 0), ids, weight), result);
    }
    Value rows = gather(table, index, 0);
    if (padding_idx) {
      const Value is_padding = call(Op::Equal, index, scalar_like(index, (*padding_idx + count) % count));
      rows = select(is_padding, detach(rows), rows);
    }
    return reshape(rows, result);
  });
}

ValuesAndIndices sort(const Tensor& x, std::int64_t dim, bool descending) {
  return sorted("sort", x, dim, descending, {});
}

Tensor argsort(const Tensor& x, std::int64_t dim, bool descending) {
  return record([&] { return sorted("argsort", x, dim, descending, {}).indices; });
}

ValuesAndIndices topk(const Tensor& x, std::int64_t k, std::int64_t dim, bool largest) {
  return sorted("topk", x, dim, largest, k);
}

Tensor nonzero(const Tensor& x) {
  const Shape shape = shape_of("nonzero", x);
  const std::int64_t count = read_count("nonzero", x, shape);
  return compute([&] {
    if (shape.empty() || count == 0) return builder().constant(0, DType::Int64, {count, shape.size()});
    Value rest = reshape(set_positions(flat_flags(value_of("nonzero", x), shape), count), {count, 1});
    std::vector<Value> coordinates;
    for (int axis = shape.size() - 1; axis > 0; --axis) {
      const Value size = scalar_like(rest, shape[axis]);
      coordinates.push_back(call(Op::Remainder, rest, size));
      rest = call(Op::FloorDiv, rest, size);
    }
    coordinates.push_back(rest);
    std::ranges::reverse(coordinates);
    return concat(coordinates, 1);
  });
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  constexpr std::string_view op = "masked_select";
  const Shape shape = broadcast_shapes(op, shape_of(op, x), shape_of(op, mask));
  if (mask.dtype() != DType::Bool) fail("{}: the mask must be bool, got {}{}", op, mask.dtype(), mask.shape());
  const std::int64_t count = read_count(op, mask, shape);
  return compute([&] {
    const Value flat = reshape(broadcast(value_of(op, x), shape), {shape.numel()});
    return gather(flat, set_positions(flat_flags(value_of(op, mask), shape), count), 0);
  });
}

}  // namespace warmfuse
