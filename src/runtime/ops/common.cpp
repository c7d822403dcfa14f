#include "runtime/ops/common.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "runtime/record/alias.h"
#include "support/element.h"

namespace warmfuse::ops {
namespace {

// At 8 bytes an element, this leaves room to add a few such sizes without overflow.
constexpr std::int64_t max_elements = std::int64_t{1} << 57;

std::int64_t size_from_end(const Shape& shape, int offset) {
  return offset <= shape.size() ? shape[shape.size() - offset] : 1;
}

Shape all_axes(Value x) { return axes_of("reduce", x.shape(), {}); }

}  // namespace

Tensor compute(FunctionRef<Value()> body) {
  return record([&] { return tensor_of(body()); });
}

Tensor compute_contiguous(FunctionRef<Value()> body) { return runtime::as_contiguous(compute(body)); }

Tensor map_real(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function) {
  return compute([&] {
    const Value v = value_of(op, x);
    const DType dtype = floating_or_default(v.dtype());
    return cast(function(cast(v, widened(dtype))), dtype);
  });
}

Tensor map_floating(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function) {
  return compute([&] {
    const Value v = floating_value(op, x);
    return cast(function(widen(v)), x.dtype());
  });
}

const Shape& shape_of(std::string_view op, const Tensor& x) {
  if (!x.defined()) fail("{}: the tensor is undefined", op);
  return x.shape();
}

Value number_value(std::string_view op, const Tensor& x) {
  const Value v = value_of(op, x);
  if (v.dtype() == DType::Bool) fail("{}: is not defined on bool; convert the tensor with to()", op);
  return v;
}

Value floating_value(std::string_view op, const Tensor& x) {
  const Value v = value_of(op, x);
  if (!is_floating(v.dtype())) fail("{}: needs a floating-point tensor, got {}{}", op, v.dtype(), v.shape());
  return v;
}

Value mask_value(std::string_view op, const Tensor& mask) {
  const Value v = value_of(op, mask);
  if (v.dtype() != DType::Bool) fail("{}: the mask must be bool, got {}{}", op, v.dtype(), v.shape());
  return v;
}

Value index_value(std::string_view op, const Tensor& index) {
  const Value v = value_of(op, index);
  if (category(v.dtype()) != 1) fail("{}: indices must be integers, got {}{}", op, v.dtype(), v.shape());
  return v;
}

void check_shape(std::string_view op, const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) fail("{}: shape {} has a negative size", op, shape);
    // A size of 0 must not hide the others, whose product is a stride.
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count) || count > max_elements) {
      fail("{}: shape {} has too many elements", op, shape);
    }
  }
}

void check_fits(std::string_view op, Scalar value, DType dtype) {
  if (category(dtype) != 1) return;
  const std::int64_t stored = decode(encode(value, dtype), dtype).integer();
  if (!is_floating(value.kind())) {
    if (stored != value.integer()) fail("{}: {} does not fit in {}", op, value.integer(), dtype);
  } else if (static_cast<double>(stored) != std::trunc(value.real())) {
    fail("{}: {} does not fit in {}", op, value.real(), dtype);
  }
}

void check_finite(std::string_view op, double value, DType dtype) {
  if (!std::isfinite(decode(encode(value, dtype), dtype).real())) fail("{}: {} does not fit in {}", op, value, dtype);
}

void check_probability(std::string_view op, double p) {
  if (std::isnan(p) || p < 0 || p > 1) fail("{}: the probability {} is not between 0 and 1", op, p);
}

void require(std::string_view message, Value condition) { check_condition(ir::intern(message), condition); }

void require(std::string_view message, const Tensor& condition) {
  runtime::with_recording([&] { require(message, value_of(message, condition)); });
}

std::int64_t axis_of(std::string_view op, const Shape& shape, std::int64_t dim) {
  if (dim < -shape.size() || dim >= shape.size()) fail("{}: dimension {} is out of range for {}", op, dim, shape);
  return dim < 0 ? dim + shape.size() : dim;
}

std::int64_t new_axis_of(std::string_view op, const Shape& shape, std::int64_t dim) {
  if (shape.size() == max_rank) fail("{}: cannot add a dimension to {}: the most is {}", op, shape, max_rank);
  if (dim < -shape.size() - 1 || dim > shape.size()) fail("{}: dimension {} is out of range for {}", op, dim, shape);
  return dim < 0 ? dim + shape.size() + 1 : dim;
}

std::int64_t clip_bound(std::int64_t bound, std::int64_t size) {
  return std::clamp<std::int64_t>(bound < 0 ? bound + size : bound, 0, size);
}

Shape axes_of(std::string_view op, const Shape& shape, const Dims& dims) {
  std::array<bool, max_rank> listed{};
  for (const std::int64_t dim : dims) {
    const bool of_scalar = shape.empty() && (dim == 0 || dim == -1);
    bool& seen = listed[static_cast<std::size_t>(of_scalar ? 0 : axis_of(op, shape, dim))];
    if (seen) fail("{}: dimension {} comes twice in {}", op, dim, to_string(dims));
    seen = true;
  }
  Shape axes;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (dims.empty() || listed[static_cast<std::size_t>(axis)]) axes.push_back(axis);
  }
  return axes;
}

Joint join(std::string_view op, std::initializer_list<const Operand*> operands) {
  // Tensors with dimensions, 0-d tensors and numbers. A later class counts only if its category is higher.
  std::array<std::optional<DType>, 3> classes;
  const auto promote = [&](std::size_t index, DType dtype) {
    classes[index] = promote_types(classes[index].value_or(dtype), dtype);
  };
  Shape shape;
  for (const Operand* operand : operands) {
    if (operand == nullptr) continue;
    if (operand->is_tensor()) {
      const Shape& own = shape_of(op, operand->tensor());
      shape = broadcast_shapes(op, shape, own);
      promote(own.empty() ? 1 : 0, operand->tensor().dtype());
    } else {
      promote(2, std::min(operand->scalar().kind(), DType::Float32));
    }
  }
  DType dtype = DType::Bool;
  for (const std::optional<DType>& candidate : classes) {
    if (candidate && category(*candidate) > category(dtype)) dtype = *candidate;
  }
  return {.dtype = dtype, .shape = shape};
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  if (a.empty() || a == b) return b;
  Shape result;
  for (int offset = std::max(a.size(), b.size()); offset > 0; --offset) {
    const std::int64_t m = size_from_end(a, offset);
    const std::int64_t n = size_from_end(b, offset);
    if (m != n && m != 1 && n != 1) fail("{}: cannot broadcast {} with {}: sizes {} and {} differ", op, a, b, m, n);
    result.push_back(m == 1 ? n : m);
  }
  check_shape(op, result);
  return result;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  if (from.size() > to.size()) return false;
  return std::equal(from.begin(), from.end(), to.end() - from.size(),
                    [](std::int64_t size, std::int64_t wanted) { return size == wanted || size == 1; });
}

Value operand_value(std::string_view op, const Operand& operand, DType dtype, const Shape& shape) {
  if (!operand.is_tensor()) return runtime_scalar(operand.scalar(), dtype, shape);
  const Value v = value_of(op, operand.tensor());
  if (v.node().shape == shape) return cast(v, dtype);
  if (!broadcasts_to(v.shape(), shape)) fail("{}: cannot broadcast {} to {}", op, v.shape(), shape);
  return broadcast(cast(v, dtype), shape);
}

Value positions(const Shape& shape, std::int64_t axis) {
  return broadcast(builder().iota(Shape::filled(shape.size(), 1).with(axis, shape[axis])), shape);
}

std::int64_t count_over(const Shape& shape, const Shape& axes) {
  std::int64_t count = 1;
  for (const std::int64_t axis : axes) count *= shape[axis];
  return count;
}

Value reduce_over(Op op, Value x, const Shape& axes) { return axes.empty() ? x : reduce(op, x, axes); }

Value mean_over(Value x, const Shape& axes) {
  // Dividing, once per result, keeps the mean of equal values exact; a reciprocal would not.
  const Value total = reduce_over(Op::Sum, x, axes);
  return total / scalar_like(total, count_over(x.shape(), axes));
}

Value sum_all(Value x) { return reshape(reduce_over(Op::Sum, x, all_axes(x)), {}); }

Value mean_all(Value x) { return reshape(mean_over(x, all_axes(x)), {}); }

}  // namespace warmfuse::ops
