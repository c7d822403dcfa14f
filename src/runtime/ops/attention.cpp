#include "ir/attention.h"

#include <algorithm>
#include <cmath>

#include "runtime/ops/common.h"
#include "runtime/ops/matmul.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse {

using namespace ops;

namespace {

constexpr std::string_view attention = "scaled_dot_product_attention";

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
        k.shape()[-2] != v.shape()[-2]) {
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
