#include "runtime/ops/matmul.h"

#include <span>

#include "runtime/ops/common.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse {

using namespace ops;

namespace {

/// All but the last two sizes.
Shape batch_of(const Shape& shape) { return Shape(std::span(shape.begin(), shape.end() - 2)); }

Shape matrices(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

/// The leading dimensions as the rows of one matrix.
Value as_matrix(Value x) {
  const Shape shape = x.shape();
  return reshape(x, {shape.product(0, shape.size() - 1), shape.back()});
}

/// Integers have no matmul primitive; their products and sums fuse into one row kernel.
Value multiply_integers(Value a, Value b) {
  const Shape result = a.shape().with(a.rank() - 1, b.shape().back());
  const Shape terms = {batch_of(result).numel(), result[-2], result.back(), a.shape().back()};
  check_shape("matmul", terms);
  const Value left = broadcast(reshape(a, terms.with(2, 1)), terms);
  const Value right = broadcast(reshape(transpose(b), terms.with(1, 1)), terms);
  return reshape(reduce(Op::Sum, left * right, {3}), result);
}

}  // namespace

Value ops::multiply(std::string_view op, Value a, Value b) {
  const Shape left = a.shape();
  const Shape right = b.shape();
  const Shape batch = broadcast_shapes(op, batch_of(left), batch_of(right));
  const Shape result = matrices(batch, left[-2], right.back());
  check_shape(op, result);
  if (right.size() == 2) {
    // One tall product is faster than many short ones, and needs no sum in the gradient of b.
    a = as_matrix(a);
  } else {
    a = broadcast(a, matrices(batch, left[-2], left.back()));
    b = broadcast(b, matrices(batch, right[-2], right.back()));
  }
  return reshape(is_floating(a.dtype()) ? wide_matmul(a, b) : multiply_integers(a, b), result);
}

void ops::check_factors(std::string_view op, Value a, Value b) {
  if (a.dtype() != b.dtype() || a.dtype() == DType::Bool) {
    fail("{}: cannot multiply {}{} by {}{}: needs one numeric dtype", op, a.dtype(), a.shape(), b.dtype(), b.shape());
  }
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  return compute([&] {
    Value x = value_of("matmul", autocast_down(a));
    Value y = value_of("matmul", autocast_down(b));
    check_factors("matmul", x, y);
    const Shape left = x.shape();
    const Shape right = y.shape();
    if (left.empty() || right.empty()) fail("matmul: cannot multiply {} by {}: each needs a dimension", left, right);
    const std::int64_t inner = right.size() == 1 ? right[0] : right[-2];
    if (left.back() != inner) {
      fail("matmul: cannot multiply {} by {}: inner sizes {} and {} differ", left, right, left.back(), inner);
    }
    if (left.size() == 1) x = reshape(x, {1, inner});
    if (right.size() == 1) y = reshape(y, {inner, 1});
    const Value product = cast(multiply("matmul", x, y), x.dtype());
    Shape result = product.shape();
    if (left.size() == 1) result = result.erased(result.size() - 2);
    if (right.size() == 1) result = result.erased(result.size() - 1);
    return reshape(product, result);
  });
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return compute([&] {
    const Value input = value_of("linear", autocast_down(x));
    const Value w = value_of("linear", autocast_down(weight));
    check_factors("linear", input, w);
    const Shape shape = input.shape();
    if (shape.empty() || w.rank() != 2 || shape.back() != w.shape()[1]) {
      fail("linear: the input {} does not fit the weight {}, which is [out, in]", shape, w.shape());
    }
    const std::int64_t features = w.shape()[0];
    const Value rows = as_matrix(input);
    Value result = multiply("linear", rows, transpose(w));
    if (bias.defined()) {
      const Value b = value_of("linear", autocast_down(bias));
      if (b.dtype() != w.dtype() || !broadcasts_to(b.shape(), {features})) {
        fail("linear: the bias is {}{}, and must be {}[{}]", b.dtype(), b.shape(), w.dtype(), features);
      }
      result = result + broadcast(widen(b), result.shape());
    }
    return reshape(cast(result, input.dtype()), shape.with(shape.size() - 1, features));
  });
}

}  // namespace warmfuse
