// The ops that shapes are computed with, on known values and on tensors.

#include <algorithm>
#include <array>

#include "ir/oracle.h"
#include "onnx/value.h"
#include "runtime/ops/common.h"
#include "warmfuse/ops.h"

namespace warmfuse::onnx {
namespace {

using ir::Op;

Shape row_major_strides(const Shape& shape) {
  Shape strides = shape;
  for (int axis = 0; axis < shape.size(); ++axis) strides[axis] = shape.product(axis + 1, shape.size());
  return strides;
}

Known strided(const Known& x, const Shape& shape, const Shape& strides, std::int64_t first = 0) {
  Known result{.dtype = x.dtype, .shape = shape, .elements = std::vector<Bits>(shape.numel())};
  for (std::int64_t i = 0; i < shape.numel(); ++i) {
    std::int64_t source = first;
    std::int64_t rest = i;
    for (int axis = shape.size() - 1; axis >= 0; rest /= shape[axis--]) source += rest % shape[axis] * strides[axis];
    result.elements[i] = x.elements[source];
  }
  return result;
}

Known stretched(const Known& x, const Shape& shape) {
  const Shape own = row_major_strides(x.shape);
  Shape strides = Shape::filled(shape.size(), 0);
  for (int axis = -x.shape.size(); axis < 0; ++axis) strides[axis] = x.shape[axis] == 1 ? 0 : own[axis];
  return strided(x, shape, strides);
}

/// A number where that leaves the result's dtype and shape as they are.
Operand beside(const Value& x, const Value& other) {
  const std::optional<Scalar> number = x.number();
  return number && !other.number() && x.dim() <= other.dim() ? Operand(*number) : Operand(x.tensor());
}

Tensor record_binary(Op op, const Operand& a, const Operand& b) {
  switch (op) {
    case Op::Add: return add(a, b);
    case Op::Sub: return sub(a, b);
    case Op::Mul: return mul(a, b);
    case Op::Div: return div(a, b);
    case Op::FloorDiv: return floor_divide(a, b);
    case Op::Remainder: return remainder(a, b);
    case Op::Maximum: return maximum(a, b);
    case Op::Minimum: return minimum(a, b);
    case Op::And: return bitwise_and(a, b);
    case Op::Or: return bitwise_or(a, b);
    case Op::Xor: return bitwise_xor(a, b);
    case Op::Equal: return eq(a, b);
    case Op::Less: return lt(a, b);
    case Op::LessEqual: return le(a, b);
    default: internal_error("onnx: {} is no binary op", info(op).name);
  }
}

/// Whether the primitive takes `dtype` as it is. The public ops convert or refuse the others.
bool in_domain(Op op, DType dtype) {
  switch (info(op).domain) {
    case ir::Domain::Floating: return is_floating(dtype);
    case ir::Domain::Integer: return ops::category(dtype) == 1;
    case ir::Domain::Bitwise: return !is_floating(dtype);
    case ir::Domain::Any: return true;
    default: return dtype != DType::Bool;
  }
}

}  // namespace

Value apply(Op op, const Value& x) {
  if (x.known() == nullptr || !in_domain(op, x.dtype()))
    return (op == Op::Neg ? neg : op == Op::Abs ? abs : op == Op::Floor ? floor : sqrt)(x.tensor());
  Known result = *x.known();
  for (Bits& element : result.elements) element = evaluate_element(op, result.dtype, result.dtype, {&element, 1});
  return result;
}

Value apply(Op op, const Value& a, const Value& b) {
  if (a.known() != nullptr && b.known() != nullptr && a.dtype() == b.dtype() && in_domain(op, a.dtype())) {
    const Shape shape = ops::broadcast_shapes(info(op).name, a.shape(), b.shape());
    const bool is_by_zero =
        (op == Op::FloorDiv || op == Op::Remainder) && std::ranges::count(b.known()->elements, Bits{0}) > 0;
    if (Known::can_hold(shape) && !is_by_zero) {
      Known result = stretched(*a.known(), shape);
      const Known right = stretched(*b.known(), shape);
      if (is_comparison(op)) result.dtype = DType::Bool;
      for (std::size_t i = 0; i < result.elements.size(); ++i) {
        result.elements[i] =
            evaluate_element(op, result.dtype, right.dtype, std::array{result.elements[i], right.elements[i]});
      }
      return result;
    }
  }
  const Operand left = beside(a, b);
  return record_binary(op, left, beside(b, a));
}

Value converted(const Value& x, DType dtype) {
  if (x.known() == nullptr) return x.tensor().to(dtype);
  Known result = *x.known();
  for (Bits& element : result.elements) element = encode(decode(element, result.dtype), dtype);
  result.dtype = dtype;
  return result;
}

Value chosen(const Value& condition, const Value& a, const Value& b) {
  if (condition.known() != nullptr && a.known() != nullptr && b.known() != nullptr && a.dtype() == b.dtype()) {
    const Shape shape =
        ops::broadcast_shapes("where", condition.shape(), ops::broadcast_shapes("where", a.shape(), b.shape()));
    if (Known::can_hold(shape)) {
      Known result = stretched(*a.known(), shape);
      const Known holds = stretched(*condition.known(), shape);
      const Known otherwise = stretched(*b.known(), shape);
      for (std::size_t i = 0; i < result.elements.size(); ++i) {
        if (holds.elements[i] == 0) result.elements[i] = otherwise.elements[i];
      }
      return result;
    }
  }
  const Tensor mask = condition.tensor();
  const Operand first = beside(a, b);
  return where(mask, first, beside(b, a));
}

Value reshaped(const Value& x, const Shape& shape) {
  if (x.known() == nullptr || !Known::can_hold(shape) || shape.numel() != x.shape().numel())
    return reshape(x.tensor(), shape);
  return Known{.dtype = x.dtype(), .shape = shape, .elements = x.known()->elements};
}

Value permuted(const Value& x, const Shape& order) {
  if (x.known() == nullptr) return permute(x.tensor(), order);
  const Shape own = row_major_strides(x.shape());
  Shape shape;
  Shape strides;
  for (const std::int64_t axis : order) {
    shape.push_back(x.shape()[axis]);
    strides.push_back(own[axis]);
  }
  return strided(*x.known(), shape, strides);
}

Value expanded(const Value& x, const Shape& shape) {
  ops::check_shape("expand", shape);
  const Shape whole = ops::broadcast_shapes("expand", x.shape(), shape);
  if (x.known() != nullptr && Known::can_hold(whole)) return stretched(*x.known(), whole);
  const std::optional<Scalar> number = x.number();
  return number ? full(whole, *number, x.dtype()) : expand(x.tensor(), whole);
}

Value sliced(const Value& x, std::int64_t axis, std::int64_t start, std::int64_t count, std::int64_t step) {
  if (count <= 1) step = 1;
  if (x.known() != nullptr) {
    const Shape strides = row_major_strides(x.shape());
    return strided(*x.known(), x.shape().with(axis, count), strides.with(axis, strides[axis] * step),
                   start * strides[axis]);
  }
  const std::int64_t last = start + ((count - 1) * step);
  if (step > 0) return slice(x.tensor(), axis, start, last + 1, step);
  return flip(slice(x.tensor(), axis, last, start + 1, -step), axis);
}

Value selected(const Value& x, std::int64_t axis, std::int64_t position) {
  return reshaped(sliced(x, axis, position, 1), x.shape().erased(axis));
}

Value joined(const Values& parts, std::int64_t axis) {
  const Value& first = parts.at(0);
  Shape shape = first.shape().with(axis, 0);
  const bool fits = std::ranges::all_of(parts, [&](const Value& part) {
    if (part.known() == nullptr || part.dtype() != first.dtype() || part.dim() != shape.size()) return false;
    shape[axis] += part.shape()[axis];
    return part.shape().with(axis, shape[axis]) == shape;
  });
  if (!fits || !Known::can_hold(shape)) {
    Tensors tensors;
    for (const Value& part : parts) tensors.push_back(part.tensor());
    return cat(tensors, axis);
  }
  Known result{.dtype = first.dtype(), .shape = shape, .elements = {}};
  for (std::int64_t row = 0; row < shape.product(0, axis) && shape.numel() > 0; ++row) {
    for (const Value& part : parts) {
      const std::int64_t length = part.shape().product(axis, shape.size());
      std::copy_n(part.known()->elements.begin() + (row * length), length, std::back_inserter(result.elements));
    }
  }
  return result;
}

Value stacked(const Values& parts, std::int64_t axis) {
  Values rows;
  for (const Value& part : parts) {
    if (part.shape() != parts[0].shape()) fail("cannot stack {} with {}", parts[0].shape(), part.shape());
    rows.push_back(reshaped(part, part.shape().inserted(axis, 1)));
  }
  return joined(rows, axis);
}

Tensor from_the_front(const Tensor& indices, std::int64_t size) {
  if (ops::category(indices.dtype()) != 1) fail("indices must be integers, got {}", indices.dtype());
  const Tensor wide = indices.to(DType::Int64);
  // One that is out of range stays as it is, for the message.
  return where((wide < 0) & (wide >= -size), wide + size, wide);
}

Value taken(const Value& x, std::int64_t axis, const Value& indices) {
  const Shape own = x.shape();
  const Shape listed = indices.shape();
  const std::int64_t size = own[axis];
  Shape shape = own.erased(axis);
  for (int i = 0; i < listed.size(); ++i) shape = shape.inserted(axis + i, listed[i]);
  if (indices.known() != nullptr && (listed.numel() == 1 || (x.known() != nullptr && listed.numel() > 0))) {
    Values parts;
    for (const std::int64_t index : indices.integers()) {
      if (index < -size || index >= size) fail("the index {} is out of range for axis {} of {}", index, axis, own);
      parts.push_back(sliced(x, axis, index < 0 ? index + size : index, 1));
    }
    return reshaped(parts.size() == 1 ? parts[0] : joined(parts, axis), shape);
  }
  const Tensor positions = from_the_front(indices.tensor(), size);
  return reshape(index_select(x.tensor(), axis, reshape(positions, {listed.numel()})), shape);
}

}  // namespace warmfuse::onnx
