#include "warmfuse/nn/transformer.h"

#include <initializer_list>

#include "runtime/ops/common.h"
#include "warmfuse/nn/init.h"
#include "warmfuse/ops.h"
#include "warmfuse/random.h"

namespace warmfuse::nn {
namespace {

using NamedParts = std::initializer_list<std::pair<const char*, Module*>>;

MultiheadAttentionOptions attention_options(const TransformerOptions& options) {
  return {.dropout = options.dropout, .bias = options.bias, .batch_first = options.batch_first};
}

LayerNorm norm_for(std::int64_t d_model, const TransformerOptions& options) {
  return LayerNorm(d_model, options.layer_norm_eps, true, options.bias);
}

/// x + block(x), with a norm before the block or after the sum.
Tensor residual_block(const Tensor& x, const LayerNorm& norm, const Dropout& dropout, bool norm_first,
                      FunctionRef<Tensor(const Tensor&)> block) {
  return norm_first ? x + dropout(block(norm(x))) : norm(x + dropout(block(x)));
}

/// Each layer draws the same numbers. Returns the last norm, if there is one.
template <class Layer>
std::shared_ptr<LayerNorm> stack_layers(ModuleList<Layer>& layers, std::int64_t d_model, std::int64_t nhead,
                                        std::int64_t count, const TransformerOptions& options, bool has_norm) {
  if (count < 0) fail("Transformer: cannot have {} layers", count);
  const RandomState start = get_rng_state();
  for (std::int64_t i = 0; i < count; ++i) {
    if (i > 0) set_rng_state(start);
    layers.emplace_back(d_model, nhead, options);
  }
  return has_norm ? std::make_shared<LayerNorm>(d_model, options.layer_norm_eps, true, options.bias) : nullptr;
}

template <class Layer, class... Others>
Tensor through_layers(const ModuleList<Layer>& layers, const std::shared_ptr<LayerNorm>& norm, const Tensor& x,
                      const Others&... others) {
  Tensor flow = layers.size() == 0 ? x : layers[0](x, others...);
  for (std::size_t i = 1; i < layers.size(); ++i) flow = layers[i](flow, others...);
  return norm ? (*norm)(flow) : flow;
}

}  // namespace

TransformerEncoderLayer::TransformerEncoderLayer(std::int64_t d_model, std::int64_t nhead,
                                                 const TransformerOptions& options)
    : self_attn(d_model, nhead, attention_options(options)),
      linear1(d_model, options.dim_feedforward, options.bias),
      dropout(options.dropout),
      linear2(options.dim_feedforward, d_model, options.bias),
      norm1(norm_for(d_model, options)),
      norm2(norm_for(d_model, options)),
      dropout1(options.dropout),
      dropout2(options.dropout),
      options_(options) {
  for (const auto& [name, part] : NamedParts{{"self_attn", &self_attn},
                                             {"linear1", &linear1},
                                             {"dropout", &dropout},
                                             {"linear2", &linear2},
                                             {"norm1", &norm1},
                                             {"norm2", &norm2},
                                             {"dropout1", &dropout1},
                                             {"dropout2", &dropout2}})
    register_module(name, *part);
}

Tensor TransformerEncoderLayer::forward(const Tensor& src, const AttentionMasks& masks) const {
  const Tensor attended = residual_block(src, norm1, dropout1, options_.norm_first, [&](const Tensor& x) {
    return self_attn(x, x, x, masks, AttentionWeights::None).first;
  });
  return residual_block(attended, norm2, dropout2, options_.norm_first,
                        [&](const Tensor& x) { return linear2(dropout(options_.activation(linear1(x)))); });
}

TransformerDecoderLayer::TransformerDecoderLayer(std::int64_t d_model, std::int64_t nhead,
                                                 const TransformerOptions& options)
    : self_attn(d_model, nhead, attention_options(options)),
      multihead_attn(d_model, nhead, attention_options(options)),
      linear1(d_model, options.dim_feedforward, options.bias),
      dropout(options.dropout),
      linear2(options.dim_feedforward, d_model, options.bias),
      norm1(norm_for(d_model, options)),
      norm2(norm_for(d_model, options)),
      norm3(norm_for(d_model, options)),
      dropout1(options.dropout),
      dropout2(options.dropout),
      dropout3(options.dropout),
      options_(options) {
  for (const auto& [name, part] : NamedParts{{"self_attn", &self_attn},
                                             {"multihead_attn", &multihead_attn},
                                             {"linear1", &linear1},
                                             {"dropout", &dropout},
                                             {"linear2", &linear2},
                                             {"norm1", &norm1},
                                             {"norm2", &norm2},
                                             {"norm3", &norm3},
                                             {"dropout1", &dropout1},
                                             {"dropout2", &dropout2},
                                             {"dropout3", &dropout3}})
    register_module(name, *part);
}

Tensor TransformerDecoderLayer::forward(const Tensor& tgt, const Tensor& memory, const AttentionMasks& tgt_masks,
                                        const AttentionMasks& memory_masks) const {
  const Tensor attended = residual_block(tgt, norm1, dropout1, options_.norm_first, [&](const Tensor& x) {
    return self_attn(x, x, x, tgt_masks, AttentionWeights::None).first;
  });
  const Tensor informed = residual_block(attended, norm2, dropout2, options_.norm_first, [&](const Tensor& x) {
    return multihead_attn(x, memory, memory, memory_masks, AttentionWeights::None).first;
  });
  return residual_block(informed, norm3, dropout3, options_.norm_first,
                        [&](const Tensor& x) { return linear2(dropout(options_.activation(linear1(x)))); });
}

TransformerEncoder::TransformerEncoder(std::int64_t d_model, std::int64_t nhead, std::int64_t num_layers,
                                       const TransformerOptions& options, bool has_norm)
    : norm(stack_layers(layers, d_model, nhead, num_layers, options, has_norm)) {
  register_module("layers", layers);
  if (norm) register_module("norm", norm);
}

Tensor TransformerEncoder::forward(const Tensor& src, const AttentionMasks& masks) const {
  return through_layers(layers, norm, src, masks);
}

TransformerDecoder::TransformerDecoder(std::int64_t d_model, std::int64_t nhead, std::int64_t num_layers,
                                       const TransformerOptions& options, bool has_norm)
    : norm(stack_layers(layers, d_model, nhead, num_layers, options, has_norm)) {
  register_module("layers", layers);
  if (norm) register_module("norm", norm);
}

Tensor TransformerDecoder::forward(const Tensor& tgt, const Tensor& memory, const AttentionMasks& tgt_masks,
                                   const AttentionMasks& memory_masks) const {
  return through_layers(layers, norm, tgt, memory, tgt_masks, memory_masks);
}

Transformer::Transformer(std::int64_t d_model, std::int64_t nhead, std::int64_t num_encoder_layers,
                         std::int64_t num_decoder_layers, const TransformerOptions& options)
    : encoder(d_model, nhead, num_encoder_layers, options, true),
      decoder(d_model, nhead, num_decoder_layers, options, true) {
  register_module("encoder", encoder);
  register_module("decoder", decoder);
  for (const Tensor& parameter : parameters()) {
    if (parameter.dim() > 1) init::xavier_uniform_(parameter);
  }
}

Tensor Transformer::forward(const Tensor& src, const Tensor& tgt, const AttentionMasks& src_masks,
                            const AttentionMasks& tgt_masks, const AttentionMasks& memory_masks) const {
  return decoder(tgt, encoder(src, src_masks), tgt_masks, memory_masks);
}

Tensor Transformer::generate_square_subsequent_mask(std::int64_t size, DType dtype) {
  return runtime::record([&] { return triu(full({size, size}, -ops::infinity, dtype), 1); });
}

}  // namespace warmfuse::nn
