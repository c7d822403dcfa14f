#include "ir/derivatives.h"

#include <numbers>

#include "ir/activations.h"
#include "ir/attention.h"
#include "ir/collective.h"
#include "ir/convolution.h"
#include "ir/grouped_matmul.h"
#include "ir/layout.h"
#include "ir/row_set.h"
#include "support/error.h"

namespace warmfuse::ir {
namespace {

Value zeros_like(Value x) { return constant_like(x, 0); }
Value equal(Value a, Value b) { return apply(Op::Equal, {a, b}); }
Value less(Value a, Value b) { return apply(Op::Less, {a, b}); }
Value masked(Value condition, Value x) { return select(condition, x, zeros_like(x)); }
Value flip(Value x, std::int64_t axis) { return slice(x, axis, x.shape()[axis] - 1, x.shape()[axis], -1); }

Value sign(Value x) {
  const Value zero = zeros_like(x);
  const Value positive = cast(less(zero, x), x.dtype());
  return positive - cast(less(x, zero), x.dtype());
}

Value sum_to(Value grad, const Shape& shape) {
  const Shape stretched = grad.shape();
  Shape axes;
  for (int i = 0; i < shape.size(); ++i) {
    // Axes of size 1 between two stretched ones keep the sum in one piece.
    if (shape[i] == 1 && (stretched[i] != 1 || (!axes.empty() && axes.back() == i - 1))) axes.push_back(i);
  }
  return reduce(Op::Sum, grad, axes);
}

/// For Maximum and Minimum: nothing where this operand lost, half on a tie.
Value share_of_winner(Value lost, Value tied, Value grad) {
  const Value share = select(tied, grad * 0.5, grad);
  return select(lost, zeros_like(grad), share);
}

/// For Max and Min: equal shares for the elements that attain the result.
Value share_of_extreme(Value x, Value result, const Attributes& axes, Value grad) {
  const Value is_number = equal(x, x);
  const Value is_result = equal(x, broadcast(result, x.shape()));
  const Value attains = select(is_number, is_result, constant_like(is_result, true));
  const Value count = x.builder->add(Op::Sum, {cast(attains, x.dtype()).id}, axes);
  return masked(attains, broadcast(grad / count, x.shape()));
}

Value pow_derivative(Value base, Value exponent, Value result, std::size_t operand, Value grad) {
  const Value zero = zeros_like(base);
  if (operand == 0) {
    const Value slope = exponent * apply(Op::Pow, {base, exponent - 1});
    return select(equal(exponent, zero), zero, grad * slope);
  }
  const Value flat = apply(Op::And, {equal(base, zero), apply(Op::LessEqual, {zero, exponent})});
  return grad * select(flat, zero, result * apply(Op::Log, {base}));
}

/// How often `b` goes into `a`, from the remainder that is `left`. That is `b` only if `a` is tiny beside it.
Value floored_quotient(Value a, Value b, Value left) {
  const Value whole = select(equal(left, b), constant_like(b, -1), apply(Op::Round, {(a - left) / b}));
  return select(equal(b, zeros_like(b)), detach(a / b), whole);
}

bool is_transposed(Value x) {
  std::int64_t last = x.rank() - 1;
  for (; x.node().op == Op::Permute; x = (*x.builder)[x.node().inputs[0]])
    last = x.node().attrs.as<attr::Order>().values[last];
  return last != x.rank() - 1;
}

/// The gradient of a transposed operand is computed transposed, which makes it dense where it is used.
Value matmul_derivative(Value a, Value b, std::size_t operand, Value grad) {
  grad = cast(grad, a.dtype());
  if (operand == 0) return is_transposed(a) ? transpose(matmul(b, transpose(grad))) : matmul(grad, transpose(b));
  return is_transposed(b) ? transpose(matmul(transpose(grad), a)) : matmul(transpose(a), grad);
}

Value grouped_derivative(Value a, Value b, Value ends, std::size_t operand, Value grad) {
  const auto product = [&](Value x, Value y) { return cast(wide_grouped_matmul(x, y, ends), a.dtype()); };
  const bool by_rows = b.rank() > a.rank();
  grad = cast(grad, a.dtype());
  if (operand == 0) return by_rows ? product(grad, transpose(b)) : transpose(product(b, transpose(grad)));
  return by_rows && is_transposed(b) ? transpose(product(transpose(grad), a)) : product(transpose(a), grad);
}

}  // namespace

Value derivative(Value result, std::size_t operand, Value grad) {
  Builder& builder = *result.builder;
  const Attributes attrs = result.node().attrs;
  const auto axis = [&] { return attrs.as<attr::Axis>().axis; };
  const auto in = [&](std::size_t index) { return builder[result.node().inputs[index]]; };
  const Value x = in(operand);
  const auto other = [&] { return in(1 - operand); };

  switch (result.node().op) {
    case Op::Copy:
    case Op::Alias:
    case Op::Graft:
    case Op::Add: return grad;
    case Op::Cast: return cast(grad, x.dtype());
    case Op::Neg: return -grad;
    case Op::Abs: return grad * sign(x);
    case Op::Floor:
    case Op::Round: return zeros_like(x);
    case Op::Sqrt: return grad / (result * 2);
    case Op::Exp: return grad * result;
    case Op::Expm1: return grad * (result + 1);
    case Op::Log: return grad / x;
    case Op::Log1p: return grad / (x + 1);
    case Op::Sin: return grad * apply(Op::Cos, {x});
    case Op::Cos: return grad * -apply(Op::Sin, {x});
    case Op::Tanh: return grad * (1 - result * result);
    case Op::Sigmoid: return grad * (result * (1 - result));
    case Op::Erf: return grad * (apply(Op::Exp, {-(x * x)}) * (2 * std::numbers::inv_sqrtpi));
    case Op::Sub: return operand == 0 ? grad : -grad;
    case Op::Mul: return grad * other();
    case Op::Div: return operand == 0 ? grad / in(1) : -(grad / x) * result;
    case Op::Remainder: return operand == 0 ? grad : -grad * floored_quotient(in(0), x, result);
    case Op::Pow: return pow_derivative(in(0), in(1), result, operand, grad);
    case Op::Maximum: return share_of_winner(less(x, other()), equal(x, other()), grad);
    case Op::Minimum: return share_of_winner(less(other(), x), equal(x, other()), grad);
    case Op::Select:
      if (is_relu_by_result(builder.program, result.id)) return unless_at_most_zero(result, grad);
      return operand == 1 ? masked(in(0), grad) : select(in(0), zeros_like(grad), grad);
    case Op::Reshape: return reshape(grad, x.shape());
    case Op::Permute: return permute(grad, inverse_permutation(attrs.as<attr::Order>().values));
    case Op::Broadcast: return sum_to(grad, x.shape());
    case Op::Sum: return broadcast(grad, x.shape());
    case Op::Max:
    case Op::Min: return share_of_extreme(x, result, attrs, grad);
    case Op::Put: {
      const auto at = attrs.as<attr::Put>();
      return operand == 0 ? put(grad, zeros_like(in(1)), at.axis, at.start)
                          : slice(grad, at.axis, at.start, x.shape()[at.axis]);
    }
    case Op::Gather: return scatter_add(zeros_like(x), in(1), grad, axis());
    case Op::ScatterAdd: return operand == 0 ? grad : gather(grad, in(1), axis());
    case Op::Matmul: return matmul_derivative(in(0), in(1), operand, grad);
    case Op::GroupedMatmul: return grouped_derivative(in(0), in(1), in(2), operand, grad);
    case Op::Convolution:
    case Op::ConvolutionImage:
    case Op::ConvolutionWeight: return convolution_derivative(result, operand, grad);
    case Op::TableRows: return operand == 0 ? grad : row_set(in(2), grad, x.dtype());
    case Op::Replicate:
    case Op::AllReduce:
    case Op::AllGather:
    case Op::ReduceScatter:
    case Op::FromRoot:
    case Op::Send:
    case Op::Receive: return collective_derivative(result, grad);
    case Op::Attention: return attention_derivative(result, operand, grad);
    case Op::Cumsum: return flip(cumsum(flip(grad, axis()), axis()), axis());

    case Op::Input:
    case Op::Scalar:
    case Op::Constant:
    case Op::Iota:
    case Op::Random:
    case Op::FloorDiv:
    case Op::And:
    case Op::Or:
    case Op::Xor:
    case Op::Equal:
    case Op::Less:
    case Op::LessEqual:
    case Op::Slice:
    case Op::Concat:
    case Op::Argsort:
    case Op::Check:
    case Op::Await:
    case Op::Scan:
    case Op::ScanCarry:
    case Op::ScanStack:
    case Op::Backward:
    case Op::Gradient:
    case Op::AttentionGradient:
    case Op::Result: break;
  }
  internal_error("{} has no derivative rule", info(result.node().op).name);
}

}  // namespace warmfuse::ir
