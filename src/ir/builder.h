#pragma once

#include <initializer_list>
#include <optional>
#include <span>

#include "ir/program.h"
#include "ir/shape_rule.h"

namespace warmfuse::ir {

class Builder;

/// A node of a program under construction. The functions below assume valid operands: the runtime checks
/// users' arguments, and the verifier checks passes.
struct Value {
  Builder* builder = nullptr;
  Id id = no_id;

  explicit operator bool() const { return builder != nullptr; }
  /// Valid until the next node is added.
  const Node& node() const;
  Shape shape() const { return node().shape; }
  DType dtype() const { return node().dtype; }
  int rank() const { return node().shape.size(); }
};

/// As a default argument it is quicker than a new one, which would be copied just as it has been zeroed.
inline constexpr Attributes no_attrs;

class Builder {
 public:
  Builder() = default;
  /// Goes on from an existing program.
  explicit Builder(Program start) : program(std::move(start)) {}

  /// Appends a node with the current origin. It is tracked if `tracking` is on and a gradient could pass through.
  /// Its dtype and shape come from the shape rule.
  Value add(Op op, IdList inputs, const Attributes& attrs = no_attrs);
  /// The same for an op whose rule leaves a part of those open, or where they are known already.
  Value add(Op op, DType dtype, const Shape& shape, IdList inputs, const Attributes& attrs = no_attrs);
  /// Appends a node as it is.
  Value append(Node&& node);
  Value operator[](Id id) { return {.builder = this, .id = id}; }

  Value input(DType dtype, const Shape& shape, const Shape& strides);
  Value constant(Scalar value, DType dtype, const Shape& shape);
  Value iota(const Shape& shape);

  Program program;
  Origin origin;
  bool tracking = false;
};

inline const Node& Value::node() const { return builder->program[id]; }

/// A constant with the dtype and shape of `like`.
Value constant_like(Value like, Scalar value);

/// Any elementwise op but Cast.
Value apply(Op op, std::initializer_list<Value> operands);
/// Adds nothing if the dtype already matches; so with reshape, broadcast, permute and slice.
Value cast(Value x, DType dtype);
inline Value select(Value condition, Value a, Value b) { return apply(Op::Select, {condition, a, b}); }

// Arithmetic; a number is a constant of the program.
inline Value operator-(Value a) { return apply(Op::Neg, {a}); }
inline Value operator+(Value a, Value b) { return apply(Op::Add, {a, b}); }
inline Value operator-(Value a, Value b) { return apply(Op::Sub, {a, b}); }
inline Value operator*(Value a, Value b) { return apply(Op::Mul, {a, b}); }
inline Value operator/(Value a, Value b) { return apply(Op::Div, {a, b}); }
inline Value operator+(Value a, double b) { return a + constant_like(a, b); }
inline Value operator-(Value a, double b) { return a - constant_like(a, b); }
inline Value operator*(Value a, double b) { return a * constant_like(a, b); }
inline Value operator-(double a, Value b) { return constant_like(b, a) - b; }
inline Value operator/(double a, Value b) { return constant_like(b, a) / b; }

/// The same value, closed to gradients.
Value detach(Value x);
/// `value`, with the history of the tracked `carrier` in place of its own.
Value graft(Value value, Value carrier);
Value reshape(Value x, const Shape& shape);
Value permute(Value x, const Shape& order);
/// Swaps the last two dimensions.
Value transpose(Value x);
/// Adds leading dimensions as needed.
Value broadcast(Value x, const Shape& shape);
Value slice(Value x, std::int64_t axis, std::int64_t start, std::int64_t length, std::int64_t step = 1);
Value concat(std::span<const Value> parts, std::int64_t axis);
/// `x` with `part` in place of the slice that has its length. The step is positive.
Value put(Value x, Value part, std::int64_t axis, std::int64_t start, std::int64_t step = 1);

// These take any dtype: they compute in the narrowest wide one that holds it, and cast back.

/// Sum, Max or Min over distinct `axes`, which stay with size 1.
Value reduce(Op op, Value x, const Shape& axes);
Value cumsum(Value x, std::int64_t axis);
Value argsort(Value x, std::int64_t axis, bool descending);
Value scatter_add(Value base, Value index, Value source, std::int64_t axis);
/// Floating dtypes only.
Value matmul(Value a, Value b);
/// The same before it is rounded: the product of 16-bit operands is float32.
Value wide_matmul(Value a, Value b);

/// Gather and scatter_add trust their index: pass users' through `check_index`, before any broadcast.
Value gather(Value x, Value index, std::int64_t axis);
/// `index` as i64, once each element is known to be in [0, bound) or to equal `exempt`.
Value check_index(Label op, Value index, std::int64_t bound, std::optional<std::int64_t> exempt = {});
/// An integer `divisor`, once no element is 0.
Value check_divisor(Label op, Value divisor);
/// Makes the program throw `message` unless `condition` holds everywhere.
void check_condition(Label message, Value condition);

}  // namespace warmfuse::ir
