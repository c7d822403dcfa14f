#include <cmath>

#include "runtime/ops/common.h"
#include "warmfuse/nn/init.h"
#include "warmfuse/nn/transformer.h"
#include "warmfuse/ops.h"

namespace warmfuse::nn {

using namespace ops;

namespace {

constexpr std::string_view heads_op = "MultiheadAttention";

void check_heads(std::int64_t width, std::int64_t heads) {
  if (width < 1 || heads < 1 || width % heads != 0)
    fail("{}: cannot divide embed_dim {} among {} heads", heads_op, width, heads);
}

/// A mask as what is added to the scores.
Tensor additive_mask(std::string_view name, const Tensor& mask, DType dtype) {
  if (category(mask.dtype()) == 1) fail("{}: {} is {}, and must be bool or floating", heads_op, name, mask.dtype());
  return mask.dtype() == DType::Bool ? where(mask, -infinity, 0.0).to(dtype) : mask;
}

/// The sum of the masks, to be broadcast to `scores` with `more` further keys. It is undefined if there is none.
Tensor joined_masks(const Tensor& by_query, const Tensor& by_key, const Shape& scores, bool is_batched,
                    std::int64_t more, DType dtype) {
  const std::int64_t batch = scores[0];
  const std::int64_t keys = scores[3];
  Tensors terms;
  if (by_query.defined()) {
    const Shape shared = {scores[2], keys};
    const Shape each = shared.inserted(0, batch * scores[1]);
    if (by_query.shape() != shared && by_query.shape() != each)
      fail("{}: attn_mask is {}, and must be {} or {}", heads_op, by_query.shape(), shared, each);
    terms.push_back(additive_mask("attn_mask", by_query.dim() == 3 ? by_query.reshape(scores) : by_query, dtype));
  }
  if (by_key.defined()) {
    const Shape needed = is_batched ? Shape{batch, keys} : Shape{keys};
    if (by_key.shape() != needed) fail("{}: key_padding_mask is {}, and must be {}", heads_op, by_key.shape(), needed);
    terms.push_back(additive_mask("key_padding_mask", by_key.reshape({batch, 1, 1, keys}), dtype));
  }
  if (terms.empty()) return {};
  const Tensor joined = terms.size() == 2 ? terms[0] + terms[1] : terms[0];
  return more == 0 ? joined : pad(joined, {0, more});
}

}  // namespace

namespace definitions {

void MultiheadAttention::create(std::int64_t embed_dim, std::int64_t num_heads,
                                const MultiheadAttentionOptions& options) {
  check_heads(embed_dim, num_heads);
  check_shape(heads_op, {3, embed_dim});
  check_probability(heads_op, options.dropout);
  num_heads_ = num_heads;
  dropout_ = options.dropout;
  add_zero_attn_ = options.add_zero_attn;
  batch_first_ = options.batch_first;
  if (options.kdim.value_or(embed_dim) == embed_dim && options.vdim.value_or(embed_dim) == embed_dim) {
    in_proj_weight = new_parameter(heads_op, {3 * embed_dim, embed_dim});
  } else {
    q_proj_weight = new_parameter(heads_op, {embed_dim, embed_dim});
    k_proj_weight = new_parameter(heads_op, {embed_dim, options.kdim.value_or(embed_dim)});
    v_proj_weight = new_parameter(heads_op, {embed_dim, options.vdim.value_or(embed_dim)});
  }
  if (options.bias) in_proj_bias = new_parameter(heads_op, {3 * embed_dim});
  if (options.add_bias_kv) bias_k = new_parameter(heads_op, {1, 1, embed_dim});
  if (options.add_bias_kv) bias_v = new_parameter(heads_op, {1, 1, embed_dim});
}

void MultiheadAttention::reset_parameters() const {
  for (const Tensor& weight : {q_proj_weight, k_proj_weight, v_proj_weight, in_proj_weight}) {
    if (weight.defined()) init::xavier_uniform_(weight);
  }
  if (in_proj_bias.defined()) init::zeros_(in_proj_bias);
  for (const Tensor& bias : {bias_k, bias_v}) {
    if (bias.defined()) init::xavier_normal_(bias);
  }
}

// Inputs that are one tensor share a matmul.
Tensors MultiheadAttention::project(const Tensor& query, const Tensor& key, const Tensor& value) const {
  const bool is_joined = in_proj_weight.defined();
  if (is_joined && query.is_same(key) && key.is_same(value))
    return linear(query, in_proj_weight, in_proj_bias).chunk(3, -1);
  const std::int64_t width = query.size(-1);
  const auto rows = [&](const Tensor& x, std::int64_t first, std::int64_t count) {
    return x.defined() ? narrow(x, 0, first * width, count * width) : x;
  };
  const auto part = [&](const Tensor& x, const Tensor& own, std::int64_t first, std::int64_t count) {
    return linear(x, is_joined ? rows(in_proj_weight, first, count) : own, rows(in_proj_bias, first, count));
  };
  const Tensor q = part(query, q_proj_weight, 0, 1);
  if (!is_joined || !key.is_same(value)) return {q, part(key, k_proj_weight, 1, 1), part(value, v_proj_weight, 2, 1)};
  const Tensors both = part(key, {}, 1, 2).chunk(2, -1);
  return {q, both[0], both[1]};
}

std::pair<Tensor, Tensor> MultiheadAttention::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                                     const AttentionMasks& masks, AttentionWeights weights) const {
  const int rank = shape_of(heads_op, query).size();
  const bool is_batched = rank == 3;
  const int batch_axis = batch_first_ ? 0 : 1;
  const std::int64_t width = (in_proj_weight.defined() ? in_proj_weight : q_proj_weight).size(1);
  if (rank < 2 || rank > 3 || shape_of(heads_op, key).size() != rank || shape_of(heads_op, value).size() != rank ||
      query.size(-1) != width || key.shape().erased(rank - 1) != value.shape().erased(rank - 1) ||
      (is_batched && query.size(batch_axis) != key.size(batch_axis))) {
    fail("{}: query {}, key {} and value {} are not sequences of one batch, with queries of width {}", heads_op,
         query.shape(), shape_of(heads_op, key), shape_of(heads_op, value), width);
  }
  check_heads(width, num_heads_);
  if (masks.is_causal && !masks.attn_mask.defined())
    fail("{}: is_causal says that attn_mask is causal, so it needs one; see generate_square_subsequent_mask", heads_op);
  if (bias_k.defined() != bias_v.defined()) fail("{}: has only one of bias_k and bias_v", heads_op);

  return record([&] {
    // Each is [N, heads, length, E / heads].
    const auto heads_of = [&](const Tensor& x) {
      const Tensor parts = unflatten(is_batched ? x : x.unsqueeze(batch_axis), 2, {num_heads_, width / num_heads_});
      return batch_first_ ? parts.transpose(1, 2) : parts.permute({1, 2, 0, 3});
    };
    const auto extended = [&](const Tensor& x, const Tensor& bias) {
      const Tensor given = heads_of(x);
      const Shape one = given.shape().with(2, 1);
      const Tensor more =
          bias.defined() ? cat({given, bias.to(x.dtype()).reshape(one.with(0, 1)).expand(one)}, 2) : given;
      return add_zero_attn_ ? pad(more, {0, 0, 0, 1}) : more;
    };
    const Tensors projected = project(query, key, value);
    const Tensor q = heads_of(projected[0]);
    const Tensor k = extended(projected[1], bias_k);
    const Tensor v = extended(projected[2], bias_v);

    const std::int64_t keys = key.size(is_batched ? 1 - batch_axis : 0);
    const bool is_causal = masks.is_causal && !masks.key_padding_mask.defined() && weights == AttentionWeights::None;
    const Tensor mask = joined_masks(is_causal ? Tensor() : masks.attn_mask, masks.key_padding_mask,
                                     q.shape().with(3, keys), is_batched, k.size(2) - keys, q.dtype());
    const double p = module_is_training() ? dropout_ : 0;
    const auto side_by_side = [&](const Tensor& heads) {
      const Tensor joined = (batch_first_ ? heads.transpose(1, 2) : heads.permute({2, 0, 1, 3})).flatten(2);
      return is_batched ? joined : joined.squeeze(batch_axis);
    };
    if (weights == AttentionWeights::None) {
      const AttentionOptions options = {.attn_mask = mask, .dropout_p = p, .is_causal = is_causal};
      return std::pair(side_by_side(scaled_dot_product_attention(q, k, v, options)), Tensor());
    }
    // If the weights turn out to be unused, this too is fused.
    const Tensor scores = matmul(q, k.transpose(2, 3)) * (1 / std::sqrt(static_cast<double>(q.size(3))));
    const Tensor shares = dropout(softmax(mask.defined() ? scores + mask : scores, -1), p);
    const Tensor result = side_by_side(matmul(shares.to(v.dtype()), v));
    const Tensor shown = weights == AttentionWeights::Averaged ? mean(shares, 1) : shares;
    return std::pair(result, is_batched ? shown : shown.squeeze(0));
  });
}

}  // namespace definitions

MultiheadAttention::MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads,
                                       const MultiheadAttentionOptions& options)
    : out_proj(embed_dim, embed_dim, options.bias) {
  build(embed_dim, num_heads, options);
  register_module("out_proj", out_proj);
  if (options.bias) init::zeros_(out_proj.bias);
}

std::pair<Tensor, Tensor> MultiheadAttention::forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                                      const AttentionMasks& masks, AttentionWeights weights) const {
  const auto [heads, shown] = attend(query, key, value, masks, weights);
  return {out_proj(heads), shown};
}

}  // namespace warmfuse::nn
