#pragma once

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "config.h"
#include "weights.h"

namespace examples {

/// One sequence's keys and values so far: for each layer, [1, key heads, positions, head width]. Positions that have
/// not been reached hold zeros. They are float32 for any model.
struct KeyValueCache {
  wf::Tensors keys;
  wf::Tensors values;
};

/// A pretrained decoder of GPT-2's family or Llama's. It starts frozen.
class LanguageModel : public wf::nn::ModuleOf<LanguageModel> {
 public:
  LanguageModel(ModelConfig config, WeightFile file) : config_(std::move(config)) {
    register_module("weights", parameters_);
    if (config_.is_gpt2) {
      load_gpt2(file);
    } else {
      load_llama(file);
    }
    file.finish();
    requires_grad_(false);
  }

  const ModelConfig& config() const { return config_; }
  /// The folder's tensors.
  const std::map<std::string, wf::Tensor>& weights() const { return weights_; }
  /// The linear layers of all blocks.
  const std::map<std::string, Projection>& projections() const { return projections_; }

  /// Gives each of those an adapter to train.
  void add_adapters(std::int64_t rank) {
    for (auto& [name, projection] : projections_) {
      projection.add_adapter(rank);
      parameters_.push_back(projection.down);
      parameters_.push_back(projection.up);
    }
  }

  /// From tokens, [batch, time], at `positions`, [time], to features, [batch, time, width]. With a cache, they are
  /// added to it, and also see the tokens that it has. Without one, the positions must start at 0.
  wf::Tensor forward(const wf::Tensor& tokens, const wf::Tensor& positions,
                     const KeyValueCache* cache = nullptr) const {
    Place place = {.positions = positions, .cache = cache};
    wf::Tensor x = wf::embedding(tokens, embedding_, config_.padding);
    if (config_.is_gpt2) {
      x = drop(x + wf::embedding(positions, position_embedding_), config_.embedding_dropout);
    } else {
      const wf::Tensor angles = positions.unsqueeze(1) * angles_;
      place.cos = (wf::cos(angles) * config_.rope.magnitude).to(x.dtype());
      place.sin = (wf::sin(angles) * config_.rope.magnitude).to(x.dtype());
    }
    if (cache != nullptr) place.mask = wf::le(wf::arange(cache->keys[0].size(2)), positions.unsqueeze(1));
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const Layer& layer = layers_[i];
      x = x + drop(attend(i, normalize(layer.attention_norm, x), place), config_.residual_dropout);
      x = x + drop(feed_forward(layer, normalize(layer.mlp_norm, x)), config_.residual_dropout);
    }
    return normalize(final_norm_, x);
  }

  /// From features to the logits of the next token.
  wf::Tensor logits(const wf::Tensor& features) const { return wf::linear(features, head_); }

  /// The mean cross entropy of each sequence's tokens, after its first.
  wf::Tensor loss(const wf::Tensor& sequences) const {
    const wf::Tensor features = (*this)(sequences.slice(1, 0, -1), wf::arange(sequences.size(1) - 1));
    return wf::cross_entropy(logits(features.flatten(0, 1)), sequences.slice(1, 1).flatten());
  }

 private:
  struct Norm {
    wf::Tensor weight = {};
    wf::Tensor bias = {};
  };
  struct Layer {
    Norm attention_norm = {};
    /// One for all three, or one for each.
    std::vector<const Projection*> qkv = {};
    const Projection* output = nullptr;
    Norm mlp_norm = {};
    /// Null in GPT-2.
    const Projection* gate = nullptr;
    const Projection* up = nullptr;
    const Projection* down = nullptr;
  };
  /// What all layers know of where the tokens stand.
  struct Place {
    wf::Tensor positions;
    const KeyValueCache* cache;
    wf::Tensor cos = {};
    wf::Tensor sin = {};
    wf::Tensor mask = {};
  };

  wf::Tensor drop(const wf::Tensor& x, double rate) const { return rate > 0 ? wf::dropout(x, rate, is_training()) : x; }

  wf::Tensor normalize(const Norm& norm, const wf::Tensor& x) const {
    return config_.is_gpt2 ? wf::layer_norm(x, {config_.width}, norm.weight, norm.bias, config_.eps)
                           : wf::rms_norm(x, {config_.width}, norm.weight, config_.eps);
  }

  static wf::Tensor rotate(const wf::Tensor& x, const Place& place) {
    const wf::Tensors half = x.chunk(2, -1);
    return wf::cat({half[0] * place.cos - half[1] * place.sin, half[1] * place.cos + half[0] * place.sin}, -1);
  }

  wf::Tensor attend(std::size_t index, const wf::Tensor& x, const Place& place) const {
    const Layer& layer = layers_[index];
    wf::Tensors parts;
    for (const Projection* projection : layer.qkv) parts.push_back((*projection)(x));
    if (parts.size() == 1) parts = parts[0].chunk(3, -1);
    for (wf::Tensor& part : parts) part = part.view({x.size(0), x.size(1), -1, config_.head_width}).transpose(1, 2);
    wf::Tensor query = config_.is_gpt2 ? parts[0] : rotate(parts[0], place);
    wf::Tensor key = config_.is_gpt2 ? parts[1] : rotate(parts[1], place);
    wf::Tensor value = parts[2];
    if (place.cache != nullptr) {
      query = query.to(wf::DType::Float32);
      key = place.cache->keys[index].index_add_(2, place.positions, key.to(wf::DType::Float32));
      value = place.cache->values[index].index_add_(2, place.positions, value.to(wf::DType::Float32));
    }
    double scale = config_.scales_by_width ? 1 / std::sqrt(static_cast<double>(config_.head_width)) : 1;
    if (config_.scales_by_depth) scale /= static_cast<double>(index + 1);
    const wf::Tensor mixed =
        wf::scaled_dot_product_attention(query, key, value,
                                         {.attn_mask = place.mask,
                                          .dropout_p = is_training() ? config_.attention_dropout : 0,
                                          .is_causal = place.cache == nullptr,
                                          .scale = scale,
                                          .enable_gqa = config_.key_heads != config_.heads});
    return (*layer.output)(mixed.transpose(1, 2).flatten(2).to(parts[2].dtype()));
  }

  wf::Tensor feed_forward(const Layer& layer, const wf::Tensor& x) const {
    const wf::Tensor up = (*layer.up)(x);
    return (*layer.down)(layer.gate != nullptr ? config_.activation((*layer.gate)(x)) * up : config_.activation(up));
  }

  wf::Tensor keep(const std::string& name, const wf::Tensor& tensor) {
    parameters_.push_back(tensor);
    return weights_[name] = tensor;
  }
  wf::Tensor load(WeightFile& file, const std::string& name, const wf::Shape& shape) {
    return keep(name, file.take(name, shape));
  }

  Norm load_norm(WeightFile& file, const std::string& name) {
    return {.weight = load(file, name + ".weight", {config_.width}),
            .bias = config_.is_gpt2 ? load(file, name + ".bias", {config_.width}) : wf::Tensor()};
  }

  const Projection* load_projection(WeightFile& file, const std::string& name, std::int64_t in, std::int64_t out,
                                    bool has_bias = true) {
    Projection& projection = projections_[name];
    projection.is_transposed = config_.is_gpt2;
    projection.weight = load(file, name + ".weight", config_.is_gpt2 ? wf::Shape{in, out} : wf::Shape{out, in});
    if (has_bias) projection.bias = load(file, name + ".bias", {out});
    return &projection;
  }

  /// Tied tensors may be stored under either name, or under both. If the two differ, transformers unties them.
  void load_embedding_and_head(WeightFile& file, const std::string& name) {
    const std::string head_name = "lm_head.weight";
    const wf::Shape shape = {config_.vocab, config_.width};
    const bool is_under_head = config_.is_tied && !file.has(name) && file.has(head_name);
    head_ = embedding_ = keep(name, file.take(is_under_head ? head_name : name, shape));
    if (config_.is_tied && !file.has(head_name)) return;
    const wf::Tensor head = file.take(head_name, shape);
    config_.is_tied = config_.is_tied && wf::equal(head, embedding_);
    if (!config_.is_tied) head_ = keep(head_name, head);
  }

  void load_gpt2(WeightFile& file) {
    const std::int64_t width = config_.width;
    load_embedding_and_head(file, "transformer.wte.weight");
    position_embedding_ = load(file, "transformer.wpe.weight", {config_.context, width});
    for (std::int64_t i = 0; i < config_.layers; ++i) {
      const std::string block = fmt::format("transformer.h.{}.", i);
      layers_.push_back({.attention_norm = load_norm(file, block + "ln_1"),
                         .qkv = {load_projection(file, block + "attn.c_attn", width, 3 * width)},
                         .output = load_projection(file, block + "attn.c_proj", width, width),
                         .mlp_norm = load_norm(file, block + "ln_2"),
                         .up = load_projection(file, block + "mlp.c_fc", width, config_.inner_width),
                         .down = load_projection(file, block + "mlp.c_proj", config_.inner_width, width)});
    }
    final_norm_ = load_norm(file, "transformer.ln_f");
  }

  void load_llama(WeightFile& file) {
    const std::int64_t width = config_.width;
    const std::int64_t inner = config_.inner_width;
    const std::int64_t queries = config_.heads * config_.head_width;
    const std::int64_t keys = config_.key_heads * config_.head_width;
    load_embedding_and_head(file, "model.embed_tokens.weight");
    angles_ = wf::tensor(config_.rope.angles);
    for (std::int64_t i = 0; i < config_.layers; ++i) {
      const std::string block = fmt::format("model.layers.{}.", i);
      layers_.push_back(
          {.attention_norm = load_norm(file, block + "input_layernorm"),
           .qkv = {load_projection(file, block + "self_attn.q_proj", width, queries, config_.has_qkv_bias),
                   load_projection(file, block + "self_attn.k_proj", width, keys, config_.has_qkv_bias),
                   load_projection(file, block + "self_attn.v_proj", width, keys, config_.has_qkv_bias)},
           .output = load_projection(file, block + "self_attn.o_proj", queries, width, config_.has_output_bias),
           .mlp_norm = load_norm(file, block + "post_attention_layernorm"),
           .gate = load_projection(file, block + "mlp.gate_proj", width, inner, config_.has_mlp_bias),
           .up = load_projection(file, block + "mlp.up_proj", width, inner, config_.has_mlp_bias),
           .down = load_projection(file, block + "mlp.down_proj", inner, width, config_.has_mlp_bias)});
    }
    final_norm_ = load_norm(file, "model.norm");
  }

  ModelConfig config_;
  wf::nn::ParameterList parameters_;
  std::map<std::string, wf::Tensor> weights_;
  std::map<std::string, Projection> projections_;
  wf::Tensor embedding_;
  wf::Tensor position_embedding_;
  wf::Tensor angles_;
  std::vector<Layer> layers_;
  Norm final_norm_;
  wf::Tensor head_;
};

}  // namespace examples
