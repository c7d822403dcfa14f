#include <algorithm>

#include "runtime/ops/common.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/reduction.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Applies `function` to both operands, converted to `joint` and then to a type that orders them alike.
Tensor compare(std::string_view op, const Operand& a, const Operand& b, FunctionRef<Value(Value, Value)> function) {
  const Joint joint = join(op, {&a, &b});
  const DType ordered = std::max(widened(joint.dtype), DType::UInt8);
  return compute([&] {
    const Value x = cast(operand_value(op, a, joint.dtype, joint.shape), ordered);
    const Value y = cast(operand_value(op, b, joint.dtype, joint.shape), ordered);
    return function(x, y);
  });
}

Tensor combine(std::string_view op, Op primitive, const Operand& a, const Operand& b, const Joint& joint) {
  return compute([&] {
    return ir::apply(primitive,
                     {operand_value(op, a, joint.dtype, joint.shape), operand_value(op, b, joint.dtype, joint.shape)});
  });
}

Tensor logical(std::string_view op, Op primitive, const Operand& a, const Operand& b) {
  return combine(op, primitive, a, b, {.dtype = DType::Bool, .shape = join(op, {&a, &b}).shape});
}

Tensor bitwise(std::string_view op, Op primitive, const Operand& a, const Operand& b) {
  const Joint joint = join(op, {&a, &b});
  if (is_floating(joint.dtype)) fail("{}: needs bool or integers, got {}", op, joint.dtype);
  return combine(op, primitive, a, b, joint);
}

/// Tests each element of a floating tensor; for other dtypes the answer is `otherwise`.
Tensor classify(std::string_view op, const Tensor& x, bool otherwise, FunctionRef<Value(Value)> test) {
  return compute([&] {
    const Value v = value_of(op, x);
    return is_floating(v.dtype()) ? test(widen(v)) : builder().constant(otherwise, DType::Bool, v.shape());
  });
}

Tensor close(std::string_view op, const Operand& a, const Operand& b, double rtol, double atol, bool equal_nan) {
  if (!(rtol >= 0) || !(atol >= 0)) fail("{}: the tolerances {} and {} must not be negative", op, rtol, atol);
  return compare(op, a, b, [&](Value x, Value y) {
    const DType real = is_floating(x.dtype()) ? x.dtype() : DType::Float64;
    const Value reference = cast(y, real);
    Value error = call(Op::Abs, cast(x, real) - reference);
    // Two large integers may round to one real.
    if (x.dtype() == DType::Int64) error = call(Op::Maximum, error, cast(negation(call(Op::Equal, x, y)), real));
    const Value relative = call(Op::Abs, reference) * scalar_like(error, rtol);
    const Value within = call(Op::LessEqual, error, relative + scalar_like(error, atol));
    const Value near = call(Op::Or, call(Op::And, within, is_finite(error)), call(Op::Equal, x, y));
    return equal_nan ? call(Op::Or, near, call(Op::And, is_nan(x), is_nan(y))) : near;
  });
}

/// A number must fit the dtype that it is stored in.
Value stored_value(std::string_view op, const Operand& operand, DType dtype, const Shape& shape) {
  if (!operand.is_tensor()) check_fits(op, operand.scalar(), dtype);
  return operand_value(op, operand, dtype, shape);
}

}  // namespace

Tensor eq(const Operand& a, const Operand& b) {
  return compare("eq", a, b, [](Value x, Value y) { return call(Op::Equal, x, y); });
}

Tensor ne(const Operand& a, const Operand& b) {
  return compare("ne", a, b, [](Value x, Value y) { return negation(call(Op::Equal, x, y)); });
}

Tensor lt(const Operand& a, const Operand& b) {
  return compare("lt", a, b, [](Value x, Value y) { return call(Op::Less, x, y); });
}

Tensor le(const Operand& a, const Operand& b) {
  return compare("le", a, b, [](Value x, Value y) { return call(Op::LessEqual, x, y); });
}

Tensor gt(const Operand& a, const Operand& b) {
  return compare("gt", a, b, [](Value x, Value y) { return call(Op::Less, y, x); });
}

Tensor ge(const Operand& a, const Operand& b) {
  return compare("ge", a, b, [](Value x, Value y) { return call(Op::LessEqual, y, x); });
}

Tensor isnan(const Tensor& x) {
  return classify("isnan", x, false, [](Value v) { return is_nan(v); });
}

Tensor isinf(const Tensor& x) {
  return classify("isinf", x, false, [](Value v) { return is_infinite(v); });
}

Tensor isfinite(const Tensor& x) {
  return classify("isfinite", x, true, [](Value v) { return is_finite(v); });
}

Tensor isclose(const Operand& a, const Operand& b, double rtol, double atol, bool equal_nan) {
  return close("isclose", a, b, rtol, atol, equal_nan);
}

bool allclose(const Operand& a, const Operand& b, double rtol, double atol, bool equal_nan) {
  return record([&] { return all(close("allclose", a, b, rtol, atol, equal_nan)); }).item<bool>();
}

bool equal(const Tensor& a, const Tensor& b) {
  return shape_of("equal", a) == shape_of("equal", b) && record([&] { return all(eq(a, b)); }).item<bool>();
}

Tensor logical_and(const Operand& a, const Operand& b) { return logical("logical_and", Op::And, a, b); }
Tensor logical_or(const Operand& a, const Operand& b) { return logical("logical_or", Op::Or, a, b); }
Tensor logical_xor(const Operand& a, const Operand& b) { return logical("logical_xor", Op::Xor, a, b); }

Tensor logical_not(const Tensor& x) {
  return compute([&] { return negation(truth(value_of("logical_not", x))); });
}

Tensor bitwise_and(const Operand& a, const Operand& b) { return bitwise("bitwise_and", Op::And, a, b); }
Tensor bitwise_or(const Operand& a, const Operand& b) { return bitwise("bitwise_or", Op::Or, a, b); }
Tensor bitwise_xor(const Operand& a, const Operand& b) { return bitwise("bitwise_xor", Op::Xor, a, b); }

Tensor bitwise_not(const Tensor& x) {
  return compute([&] {
    const Value v = value_of("bitwise_not", x);
    if (is_floating(v.dtype())) fail("bitwise_not: needs bool or integers, got {}", v.dtype());
    return call(Op::Xor, v, constant_like(v, -1));
  });
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  const Joint joint = join("where", {&a, &b});
  return compute([&] {
    const Value mask = mask_value("where", condition);
    const Shape shape = broadcast_shapes("where", mask.shape(), joint.shape);
    return ir::apply(Op::Select, {broadcast(mask, shape), stored_value("where", a, joint.dtype, shape),
                                  stored_value("where", b, joint.dtype, shape)});
  });
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value) {
  return compute_contiguous([&] {
    const Value v = value_of("masked_fill", x);
    const Value chosen = mask_value("masked_fill", mask);
    const Shape shape = broadcast_shapes("masked_fill", v.shape(), chosen.shape());
    return ir::apply(Op::Select, {broadcast(chosen, shape), stored_value("masked_fill", value, v.dtype(), shape),
                                  broadcast(v, shape)});
  });
}

}  // namespace warmfuse
