#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "warmfuse/detail/layer.h"
#include "warmfuse/nn/containers.h"
#include "warmfuse/nn/layers.h"
#include "warmfuse/ops/functional.h"

#pragma GCC visibility push(default)

// Attention with several heads, and the layers of the original transformer. A sequence is [L, N, E], or with
// `batch_first` [N, L, E], or [L, E].
namespace warmfuse::nn {

/// The options of `MultiheadAttention`.
struct MultiheadAttentionOptions {
  double dropout = 0;                     ///< The probability of dropping each weight.
  bool bias = true;                       ///< Whether the projections have biases.
  bool add_bias_kv = false;               ///< Appends a trained key and value.
  bool add_zero_attn = false;             ///< Appends a key and a value of zeros.
  std::optional<std::int64_t> kdim = {};  ///< The width of the keys, by default that of the queries.
  std::optional<std::int64_t> vdim = {};  ///< That of the values.
  bool batch_first = false;               ///< Whether sequences are [N, L, E].
};

/// What a query must not attend to. A mask is bool, where true hides, or floating and added to the scores.
struct AttentionMasks {
  Tensor attn_mask = {};         ///< [L, S], or [N * heads, L, S].
  Tensor key_padding_mask = {};  ///< [N, S], or [S].
  bool is_causal = false;        ///< Promises that `attn_mask` is the causal mask, so that its work can be skipped.
};

/// Which weights `MultiheadAttention` returns: none, those averaged over the heads, or those of each head.
enum class AttentionWeights : std::uint8_t { None, Averaged, EachHead };

namespace definitions {

/// The members of `nn::MultiheadAttention`, but for its last projection.
class MultiheadAttention : public detail::LayerDefinition {
 public:
  /// Draws the projections, `bias_k` and `bias_v` after Xavier, and zeroes `in_proj_bias`.
  void reset_parameters() const;

  Tensor q_proj_weight;   ///< [E, E]. These three are defined if keys or values are not as wide as queries.
  Tensor k_proj_weight;   ///< [E, kdim].
  Tensor v_proj_weight;   ///< [E, vdim].
  Tensor in_proj_weight;  ///< Otherwise this is, and has all three: [3 * E, E].
  Tensor in_proj_bias;    ///< [3 * E], or undefined.
  Tensor bias_k;          ///< [1, 1, E], or undefined.
  Tensor bias_v;          ///< Likewise.

 protected:
  void create(std::int64_t embed_dim, std::int64_t num_heads, const MultiheadAttentionOptions& options);
  void members(auto& visit) {
    visit.option("num_heads", num_heads_);
    visit.option("dropout", dropout_);
    visit.option("add_zero_attn", add_zero_attn_);
    visit.option("batch_first", batch_first_);
    visit.parameter("q_proj_weight", q_proj_weight);
    visit.parameter("k_proj_weight", k_proj_weight);
    visit.parameter("v_proj_weight", v_proj_weight);
    visit.parameter("in_proj_weight", in_proj_weight);
    visit.parameter("in_proj_bias", in_proj_bias);
    visit.parameter("bias_k", bias_k);
    visit.parameter("bias_v", bias_v);
  }
  // The results of the heads side by side, and the weights.
  std::pair<Tensor, Tensor> attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const AttentionMasks& masks, AttentionWeights weights) const;

 private:
  Tensors project(const Tensor& query, const Tensor& key, const Tensor& value) const;

  std::int64_t num_heads_ = 0;
  double dropout_ = 0;
  bool add_zero_attn_ = false;
  bool batch_first_ = false;
};

}  // namespace definitions

/// Projects queries, keys and values, attends with each head, and projects the results.
class MultiheadAttention : public detail::Layer<MultiheadAttention, definitions::MultiheadAttention> {
 public:
  MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads, const MultiheadAttentionOptions& options = {});
  /// The result, and weights of [N, L, S] or [N, heads, L, S]. To keep those in memory, attention cannot be fused.
  std::pair<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionMasks& masks = {},
                                    AttentionWeights weights = AttentionWeights::Averaged) const;

  Linear out_proj;  ///< Its bias starts at zero.
};

/// The options of a transformer's layers.
struct TransformerOptions {
  std::int64_t dim_feedforward = 2048;                     ///< The width between the two linear layers.
  double dropout = 0.1;                                    ///< The probability of each dropout.
  std::function<Tensor(const Tensor&)> activation = relu;  ///< Between the two linear layers.
  double layer_norm_eps = 1e-5;                            ///< For each norm.
  bool batch_first = false;                                ///< Whether sequences are [N, L, E].
  bool norm_first = false;  ///< Whether a norm is on a block's input, or on the sum after it.
  bool bias = true;         ///< Whether the linear layers and the norms have biases.
};

/// Self-attention and then two linear layers, each added to its input.
class TransformerEncoderLayer : public ModuleOf<TransformerEncoderLayer> {
 public:
  TransformerEncoderLayer(std::int64_t d_model, std::int64_t nhead, const TransformerOptions& options = {});
  /// A sequence of the same shape.
  Tensor forward(const Tensor& src, const AttentionMasks& masks = {}) const;

  /// The parts, under PyTorch's names.
  /// @{
  MultiheadAttention self_attn;
  Linear linear1;
  Dropout dropout;
  Linear linear2;
  LayerNorm norm1, norm2;
  Dropout dropout1, dropout2;
  /// @}

 private:
  TransformerOptions options_;
};

/// The same, with attention to the encoder's output between the two.
class TransformerDecoderLayer : public ModuleOf<TransformerDecoderLayer> {
 public:
  TransformerDecoderLayer(std::int64_t d_model, std::int64_t nhead, const TransformerOptions& options = {});
  /// A sequence of the shape of `tgt`.
  Tensor forward(const Tensor& tgt, const Tensor& memory, const AttentionMasks& tgt_masks = {},
                 const AttentionMasks& memory_masks = {}) const;

  /// The parts, under PyTorch's names.
  /// @{
  MultiheadAttention self_attn, multihead_attn;
  Linear linear1;
  Dropout dropout;
  Linear linear2;
  LayerNorm norm1, norm2, norm3;
  Dropout dropout1, dropout2, dropout3;
  /// @}

 private:
  TransformerOptions options_;
};

/// Encoder layers in a row, and with `has_norm` a norm after them. As in PyTorch, all start with the same values.
class TransformerEncoder : public ModuleOf<TransformerEncoder> {
 public:
  TransformerEncoder(std::int64_t d_model, std::int64_t nhead, std::int64_t num_layers,
                     const TransformerOptions& options = {}, bool has_norm = false);
  /// With the arguments of a layer.
  Tensor forward(const Tensor& src, const AttentionMasks& masks = {}) const;

  ModuleList<TransformerEncoderLayer> layers;  ///< In order.
  std::shared_ptr<LayerNorm> norm;             ///< Or null.
};

/// The same of decoder layers.
class TransformerDecoder : public ModuleOf<TransformerDecoder> {
 public:
  TransformerDecoder(std::int64_t d_model, std::int64_t nhead, std::int64_t num_layers,
                     const TransformerOptions& options = {}, bool has_norm = false);
  /// With the arguments of a layer.
  Tensor forward(const Tensor& tgt, const Tensor& memory, const AttentionMasks& tgt_masks = {},
                 const AttentionMasks& memory_masks = {}) const;

  ModuleList<TransformerDecoderLayer> layers;  ///< In order.
  std::shared_ptr<LayerNorm> norm;             ///< Or null.
};

/// An encoder and a decoder, each with a last norm. Every matrix starts as `xavier_uniform_` draws it.
class Transformer : public ModuleOf<Transformer> {
 public:
  explicit Transformer(std::int64_t d_model = 512, std::int64_t nhead = 8, std::int64_t num_encoder_layers = 6,
                       std::int64_t num_decoder_layers = 6, const TransformerOptions& options = {});
  /// A sequence of the shape of `tgt`.
  Tensor forward(const Tensor& src, const Tensor& tgt, const AttentionMasks& src_masks = {},
                 const AttentionMasks& tgt_masks = {}, const AttentionMasks& memory_masks = {}) const;
  /// The causal mask: -inf above the diagonal, and else 0.
  static Tensor generate_square_subsequent_mask(std::int64_t size, DType dtype = DType::Float32);

  TransformerEncoder encoder;  ///< Reads `src`.
  TransformerDecoder decoder;  ///< Reads `tgt` and the encoder's output.
};

}  // namespace warmfuse::nn

#pragma GCC visibility pop
