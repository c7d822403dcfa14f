// Attention and rotary embeddings.

#include <array>
#include <cmath>
#include <limits>

#include "onnx/operator.h"

namespace warmfuse::onnx {
namespace {

constexpr double hidden_score = -std::numeric_limits<double>::infinity();

/// [batch, heads, length, size], from that or from [batch, length, heads * size].
Tensor by_heads(const Call& c, std::size_t input, std::string_view count) {
  const Tensor x = c[input];
  require_rank("an input", x.shape(), 3, 4);
  return x.dim() == 4 ? x : unflatten(x, 2, {c.integer(count), -1}).transpose(1, 2);
}

Tensor like_first_input(const Call& c, const Tensor& heads) {
  return c.value(0).dim() == 4 ? heads : heads.transpose(1, 2).flatten(2);
}

/// Which keys each query may see by their positions alone. Undefined if it sees all.
Tensor visible_keys(const Call& c, std::int64_t queries, std::int64_t keys, bool is_causal) {
  Tensor visible;
  const auto require = [&](const Tensor& more) { visible = visible.defined() ? visible & more : more; };
  const std::int64_t left = c.integer("left_window_size", -1);
  const std::int64_t right = is_causal ? 0 : c.integer("right_window_size", -1);
  const Tensor lengths = c.has(6) ? c[6].reshape({-1, 1, 1, 1}) : Tensor();
  if (c.has(6)) require(arange(keys) < lengths);
  if (left < 0 && right < 0) return visible;
  // The queries follow the cached keys, or are the last before the padding.
  const Operand first = c.has(6) ? Operand(lengths - queries) : Operand(c.has(4) ? c[4].size(2) : 0);
  const Tensor position = arange(queries).unsqueeze(1) + first;
  const Tensor ahead = arange(keys) - position;
  if (left >= 0) require(ahead >= -left);
  if (right >= 0) require(ahead <= right);
  return visible;
}

/// The node's mask with `visible`: bool if it can be. Undefined if there is neither.
Tensor whole_mask(const Call& c, std::int64_t keys, const Tensor& visible) {
  if (!c.has(3)) return visible;
  const bool is_bool = c[3].dtype() == DType::Bool;
  const Tensor given = is_bool || is_floating(c[3].dtype()) ? c[3] : c[3].to(c[0].dtype());
  const std::int64_t missing = keys - given.size(-1);
  Tensor mask = missing > 0 ? pad(given, {0, missing}, is_bool ? Scalar(false) : Scalar(hidden_score)) : given;
  if (!visible.defined()) return mask;
  return is_bool ? mask & visible : where(visible, mask, hidden_score);
}

/// The result, and the scores at the stage that the node names.
std::pair<Tensor, Tensor> attend_in_steps(const Call& c, const Tensor& query, const Tensor& key, const Tensor& value,
                                          const Tensor& mask, double scale) {
  const DType wide = promote_types(query.dtype(), DType::Float32);
  const auto shared = [&](const Tensor& x) {
    return repeat_interleave(x.to(wide), query.size(1) / std::max<std::int64_t>(x.size(1), 1), 1);
  };
  const double cap = c.real("softcap", 0);
  const Tensor scores = matmul(query.to(wide), shared(key).transpose(2, 3)) * scale;
  const Tensor capped = cap > 0 ? tanh(scores / cap) * cap : scores;
  const Tensor bias = !mask.defined() || is_floating(mask.dtype()) ? mask : where(mask, 0.0, hidden_score);
  const Tensor masked = bias.defined() ? capped + bias : capped;
  const Tensor is_empty = all(masked == hidden_score, -1, true);
  const Tensor weights = where(is_empty, 0, softmax(where(is_empty, 0, masked), -1));
  const std::array stages{scores, capped, masked, weights};
  const std::int64_t stage = c.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage >= std::ssize(stages)) fail("qk_matmul_output_mode cannot be {}", stage);
  return {matmul(weights, shared(value)).to(query.dtype()), stages.at(stage).to(query.dtype())};
}

Outputs run_attention(const Call& c) {
  const auto with_past = [&](std::size_t input) {
    const Tensor fresh = by_heads(c, input, "kv_num_heads");
    return c.has(input + 3) ? cat({c[input + 3], fresh}, 2) : fresh;
  };
  const Tensor query = by_heads(c, 0, "q_num_heads");
  const Tensor key = with_past(1);
  const Tensor value = with_past(2);
  const double scale = c.real("scale", 1 / std::sqrt(static_cast<double>(query.size(3))));
  const bool fuses = !c.wants(3) && c.real("softcap", 0) <= 0;
  const bool is_plainly_causal = fuses && c.flag("is_causal") && !c.has(4) && !c.has(6);
  const Tensor visible = visible_keys(c, query.size(2), key.size(2), c.flag("is_causal") && !is_plainly_causal);
  const Tensor mask = whole_mask(c, key.size(2), visible);
  if (!fuses) {
    const auto [result, scores] = attend_in_steps(c, query, key, value, mask, scale);
    return {like_first_input(c, result), key, value, scores};
  }
  const Tensor result = scaled_dot_product_attention(
      query, key, value.to(query.dtype()),
      {.attn_mask = mask, .is_causal = is_plainly_causal, .scale = scale, .enable_gqa = true});
  return {like_first_input(c, result), key, value};
}

Outputs run_rotary_embedding(const Call& c) {
  const Tensor x = by_heads(c, 0, "num_heads");
  const std::int64_t given = c.integer("rotary_embedding_dim", 0);
  const std::int64_t width = given == 0 ? x.size(3) : given;
  const auto table = [&](std::size_t input) { return (c.has(3) ? embedding(c[3], c[input]) : c[input]).unsqueeze(1); };
  const Tensor cosine = table(1);
  const Tensor sine = table(2);
  const std::int64_t pair_axis = c.flag("interleaved") ? 4 : 3;
  const Tensor pairs = unflatten(narrow(x, 3, 0, width), 3, pair_axis == 4 ? Shape{-1, 2} : Shape{2, -1});
  const Tensor first = pairs.select(pair_axis, 0);
  const Tensor second = pairs.select(pair_axis, 1);
  const Tensors turned{(cosine * first) - (sine * second), (sine * first) + (cosine * second)};
  const Tensor rotated = pair_axis == 4 ? stack(turned, 4).flatten(3) : cat(turned, 3);
  return like_first_input(c, width == x.size(3) ? rotated : cat({rotated, x.slice(3, width)}, 3));
}

constexpr auto attention_table = std::to_array<Operator>({
    // The softmax has at least the precision of float32.
    {"Attention", run_attention,
     "is_causal q_num_heads kv_num_heads scale softcap softmax_precision qk_matmul_output_mode left_window_size "
     "right_window_size"},
    {"RotaryEmbedding", run_rotary_embedding, "interleaved num_heads rotary_embedding_dim", inputs_from(1)},
});

}  // namespace

std::span<const Operator> attention_operators() { return attention_table; }

}  // namespace warmfuse::onnx
