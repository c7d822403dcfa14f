#include "warmfuse/ops/creation.h"

#include <algorithm>
#include <cmath>

#include "runtime/ops/common.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/indexing.h"
#include "warmfuse/ops/layout.h"
#include "warmfuse/ops/reduction.h"

namespace warmfuse {

using namespace ops;

namespace {

Tensor constant(std::string_view op, const Shape& shape, int value, DType dtype) {
  check_shape(op, shape);
  return compute([&] { return builder().constant(value, dtype, shape); });
}

Tensor filled(std::string_view op, const Shape& shape, Scalar value, DType dtype) {
  check_shape(op, shape);
  check_fits(op, value, dtype);
  return compute([&] { return runtime_scalar(value, dtype, shape); });
}

Tensor constant_as(std::string_view op, const Tensor& like, int value, std::optional<DType> dtype) {
  const Shape& shape = shape_of(op, like);
  const DeviceScope scope(like.device());
  return constant(op, shape, value, dtype.value_or(like.dtype()));
}

/// The length of a range that is known to run in the direction of its step.
std::int64_t range_length(Scalar start, Scalar end, Scalar step, bool integral) {
  const double estimate = std::ceil((end.real() - start.real()) / step.real());
  if (!(estimate < 0x1p62)) fail("arange: {} to {} by {} has too many elements", start.real(), end.real(), step.real());
  if (!integral) return static_cast<std::int64_t>(estimate);
  // Unsigned, as the distance between two int64 values may not fit in one.
  const auto distance = [](std::int64_t a, std::int64_t b) {
    return static_cast<std::uint64_t>(std::max(a, b)) - static_cast<std::uint64_t>(std::min(a, b));
  };
  const std::uint64_t span = distance(start.integer(), end.integer());
  return span == 0 ? 0 : static_cast<std::int64_t>((span - 1) / distance(step.integer(), 0) + 1);
}

Tensor triangle(std::string_view op, const Tensor& x, std::int64_t diagonal, bool lower) {
  return compute([&] {
    const Value v = value_of(op, x);
    const Shape shape = v.shape();
    if (shape.size() < 2) fail("{}: needs at least 2 dimensions, got {}", op, shape);
    const Value column = positions(shape, shape.size() - 1);
    const Value offset = column - positions(shape, shape.size() - 2);
    const Value limit = scalar_like(offset, diagonal);
    return select(lower ? call(Op::LessEqual, offset, limit) : call(Op::LessEqual, limit, offset), v, zero_like(v));
  });
}

/// The count follows from the sizes, so nothing is read, and a compiled function can be replayed.
Tensor triangle_indices(std::string_view op, std::int64_t rows, std::int64_t columns, std::int64_t diagonal,
                        bool lower) {
  check_shape(op, {rows, columns});
  // Row r is cut before column r + shift.
  const std::int64_t shift = std::clamp(diagonal, -rows - 1, columns) + (lower ? 1 : 0);
  std::int64_t left = 0;
  for (std::int64_t row = 0; row < rows; ++row) left += std::clamp<std::int64_t>(row + shift, 0, columns);
  const std::int64_t total = lower ? left : rows * columns - left;
  return record([&] {
    const Tensor cuts = clamp(arange(rows) + shift, 0, columns);
    const Tensor counts = lower ? cuts : columns - cuts;
    const Tensor owners = repeat_interleave(arange(rows), counts, 0, total);
    const Tensor origins = cumsum(counts, 0) - (lower ? cuts : counts + cuts);
    return stack({owners, arange(total) - index_select(origins, 0, owners)});
  });
}

}  // namespace

Tensor zeros(const Shape& shape, DType dtype) { return constant("zeros", shape, 0, dtype); }

Tensor ones(const Shape& shape, DType dtype) { return constant("ones", shape, 1, dtype); }

Tensor full(const Shape& shape, Scalar value, std::optional<DType> dtype) {
  return filled("full", shape, value, dtype.value_or(std::min(value.kind(), DType::Float32)));
}

Tensor zeros_like(const Tensor& like, std::optional<DType> dtype) { return constant_as("zeros_like", like, 0, dtype); }

Tensor ones_like(const Tensor& like, std::optional<DType> dtype) { return constant_as("ones_like", like, 1, dtype); }

Tensor full_like(const Tensor& like, Scalar value, std::optional<DType> dtype) {
  const Shape& shape = shape_of("full_like", like);
  const DeviceScope scope(like.device());
  return filled("full_like", shape, value, dtype.value_or(like.dtype()));
}

Tensor Tensor::new_zeros(const Shape& shape) const {
  const DeviceScope scope(device());
  return constant("new_zeros", shape, 0, dtype());
}

Tensor Tensor::new_ones(const Shape& shape) const {
  const DeviceScope scope(device());
  return constant("new_ones", shape, 1, dtype());
}

Tensor Tensor::new_full(const Shape& shape, Scalar value) const {
  const DeviceScope scope(device());
  return filled("new_full", shape, value, dtype());
}

Tensor arange(Scalar end, std::optional<DType> dtype) { return arange(0, end, 1, dtype); }

Tensor arange(Scalar start, Scalar end, Scalar step, std::optional<DType> dtype) {
  const bool finite = std::isfinite(start.real()) && std::isfinite(end.real()) && std::isfinite(step.real());
  const bool integral = !is_floating(std::max({start.kind(), end.kind(), step.kind()}));
  const auto before = [&](Scalar a, Scalar b) { return integral ? a.integer() < b.integer() : a.real() < b.real(); };
  if (!finite || step.real() == 0 || (step.real() > 0 ? before(end, start) : before(start, end))) {
    fail("arange: cannot go from {} to {} in steps of {}", start.real(), end.real(), step.real());
  }
  const Shape shape = {range_length(start, end, step, integral)};
  check_shape("arange", shape);
  return compute([&] {
    // As in PyTorch, integers count from a whole start by a whole step.
    Value v = cast(builder().iota(shape), integral || (dtype && !is_floating(*dtype)) ? DType::Int64 : DType::Float64);
    v = v * scalar_like(v, step);
    return cast(v + scalar_like(v, start), dtype.value_or(integral ? DType::Int64 : DType::Float32));
  });
}

Tensor linspace(double start, double end, std::int64_t steps, DType dtype) {
  check_shape("linspace", {steps});
  if (!is_floating(dtype)) {  // As in PyTorch.
    start = std::trunc(start);
    end = std::trunc(end);
  }
  return compute([&] {
    const auto last = static_cast<double>(steps - 1);
    const Value i = cast(builder().iota({steps}), DType::Float64);
    const Value step = scalar_like(i, (end - start) / std::max(last, 1.0));
    // Each half counts from its own end, so both ends are exact.
    const Value from_start = scalar_like(i, start) + i * step;
    const Value from_end = scalar_like(i, end) - (scalar_like(i, last) - i) * step;
    return cast(select(call(Op::LessEqual, i, scalar_like(i, last / 2)), from_start, from_end), dtype);
  });
}

Tensor logspace(double start, double end, std::int64_t steps, double base, DType dtype) {
  if (!is_floating(dtype) && steps > 1) {  // As in PyTorch.
    start = std::trunc(start);
    end = std::trunc(end);
  }
  return record([&] { return pow(base, linspace(start, end, steps, DType::Float64)).to(dtype); });
}

Tensor eye(std::int64_t n, DType dtype) { return eye(n, n, dtype); }

Tensor eye(std::int64_t n, std::int64_t m, DType dtype) {
  const Shape shape = {n, m};
  check_shape("eye", shape);
  return compute([&] { return cast(ir::apply(Op::Equal, {positions(shape, 0), positions(shape, 1)}), dtype); });
}

Tensor one_hot(const Tensor& indices, std::int64_t num_classes) {
  const Shape shape = shape_of("one_hot", indices);
  const std::int64_t axis = new_axis_of("one_hot", shape, -1);
  if (num_classes == -1) {
    if (shape.numel() == 0) fail("one_hot: cannot infer the number of classes from empty indices {}", shape);
    const auto largest = max(indices).item<std::int64_t>();
    num_classes = std::clamp<std::int64_t>(largest, 0, to_end - 1) + 1;
  }
  const Shape result = shape.inserted(axis, num_classes);
  check_shape("one_hot", result);
  return compute([&] {
    const Value checked = check_index(ir::intern("one_hot"), index_value("one_hot", indices), num_classes);
    const Value wanted = broadcast(reshape(checked, result.with(axis, 1)), result);
    return cast(call(Op::Equal, positions(result, axis), wanted), DType::Int64);
  });
}

Tensor tril(const Tensor& x, std::int64_t diagonal) { return triangle("tril", x, diagonal, true); }

Tensor triu(const Tensor& x, std::int64_t diagonal) { return triangle("triu", x, diagonal, false); }

Tensor tril_indices(std::int64_t rows, std::int64_t columns, std::int64_t diagonal) {
  return triangle_indices("tril_indices", rows, columns, diagonal, true);
}

Tensor triu_indices(std::int64_t rows, std::int64_t columns, std::int64_t diagonal) {
  return triangle_indices("triu_indices", rows, columns, diagonal, false);
}

}  // namespace warmfuse
