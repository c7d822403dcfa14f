#include "runtime/ops/matmul.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "ir/attention.h"
#include "runtime/ops/common.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse {

using namespace ops;

namespace {

constexpr std::string_view attention = "scaled_dot_product_attention";

/// All but the last two sizes.
Shape batch_of(const Shape& shape) { return Shape(std::span(shape.begin(), shape.end() - 2)); }

std::int64_t rows_of(const Shape& shape) { return shape[shape.size() - 2]; }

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
  const Shape terms = {batch_of(result).numel(), rows_of(result), result.back(), a.shape().back()};
  check_shape("matmul", terms);
  const Value left = broadcast(reshape(a, terms.with(2, 1)), terms);
  const Value right = broadcast(reshape(transpose(b), terms.with(1, 1)), terms);
  return reshape(reduce(Op::Sum, left * right, {3}), result);
}

/// Repeats each head of a key or a value for the query heads that share it.
Value share_heads(Value x, const Shape& query) {
  const Shape shape = x.shape();
  if (shape.size() < 3 || query.size() < 3) {
    fail("{}: enable_gqa needs a dimension of heads, got {} and {}", attention, query, shape);
  }
  const int axis = shape.size() - 3;
  const std::int64_t heads = query[query.size() - 3];
  if (heads == shape[axis]) return x;
  if (shape[axis] == 0 || heads % shape[axis] != 0) {
    fail("{}: {} query heads cannot share {} heads evenly", attention, heads, shape[axis]);
  }
  return ir::repeat_heads(x, heads / shape[axis]);
}

Value mask_scores(Value scores, const AttentionOptions& options) {
  const Shape shape = scores.shape();
  if (options.attn_mask.defined()) {
    const Value mask = value_of(attention, options.attn_mask);
    if (category(mask.dtype()) == 1 || !broadcasts_to(mask.shape(), shape)) {
      fail("{}: attn_mask is {}{}, and must be bool or floating and broadcast to {}", attention, mask.dtype(),
           mask.shape(), shape);
    }
    if (mask.dtype() == DType::Bool) {
      // As in PyTorch, the mask is added, so it does not hide a NaN.
      scores = scores + select(broadcast(mask, shape), constant_like(scores, 0), constant_like(scores, -infinity));
    } else {
      scores = scores + broadcast(cast(mask, scores.dtype()), shape);
    }
  }
  if (!options.is_causal) return scores;
  const Value seen = ir::apply(Op::LessEqual, {positions(shape, shape.size() - 1), positions(shape, shape.size() - 2)});
  return select(seen, scores, constant_like(scores, -infinity));
}

}  // namespace

Value ops::multiply(std::string_view op, Value a, Value b) {
  const Shape left = a.shape();
  const Shape right = b.shape();
  const Shape batch = broadcast_shapes(op, batch_of(left), batch_of(right));
  const Shape result = matrices(batch, rows_of(left), right.back());
  check_shape(op, result);
  if (right.size() == 2) {
    // One tall product is faster than many short ones, and needs no sum in the gradient of b.
    a = as_matrix(a);
  } else {
    a = broadcast(a, matrices(batch, rows_of(left), left.back()));
    b = broadcast(b, matrices(batch, rows_of(right), right.back()));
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
    const std::int64_t inner = right.size() == 1 ? right[0] : rows_of(right);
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

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  check_probability(attention, options.dropout_p);
  return compute([&] {
    Value q = floating_value(attention, autocast_down(query));
    Value k = value_of(attention, autocast_down(key));
    Value v = value_of(attention, autocast_down(value));
    const DType dtype = q.dtype();
    if (k.dtype() != dtype || v.dtype() != dtype) {
      fail("{}: query, key and value are {}, {} and {}: needs one dtype", attention, dtype, k.dtype(), v.dtype());
    }
    if (q.rank() < 2 || k.rank() < 2 || v.rank() < 2 || q.shape().back() != k.shape().back() ||
        rows_of(k.shape()) != rows_of(v.shape())) {
      fail("{}: query {}, key {} and value {} are not [..., L, E], [..., S, E] and [..., S, V]", attention, q.shape(),
           k.shape(), v.shape());
    }
    if (options.enable_gqa) {
      k = share_heads(k, q.shape());
      v = share_heads(v, q.shape());
    }
    const auto width = static_cast<double>(std::max<std::int64_t>(q.shape().back(), 1));
    Value scores = multiply(attention, q, transpose(k));
    scores = mask_scores(scores * scalar_like(scores, options.scale.value_or(1 / std::sqrt(width))), options);
    Value weights = softmax_along(scores, scores.rank() - 1, options.attn_mask.defined());
    if (options.dropout_p > 0) weights = drop(weights, options.dropout_p, 1 / (1 - options.dropout_p));
    return cast(multiply(attention, cast(weights, v.dtype()), v), dtype);
  });
}

}  // namespace warmfuse
