#pragma once

#include <warmfuse/warmfuse.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include "fields.h"
#include "rope.h"

// What a Hugging Face folder's config.json says of a model. The defaults are those of transformers.
namespace examples {

namespace wf = warmfuse;

using Activation = wf::Tensor (*)(const wf::Tensor&);

struct ModelConfig {
  /// Otherwise it is of Llama's family.
  bool is_gpt2 = false;
  std::int64_t vocab = 0;
  /// The longest sequence.
  std::int64_t context = 0;
  std::int64_t layers = 0;
  std::int64_t width = 0;
  std::int64_t inner_width = 0;
  std::int64_t heads = 0;
  std::int64_t key_heads = 0;
  std::int64_t head_width = 0;
  double eps = 0;
  Activation activation = nullptr;
  /// Whether the output head is the token embedding.
  bool is_tied = false;

  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;

  // Of GPT-2: what its attention scores are divided by.
  bool scales_by_width = true;
  bool scales_by_depth = false;

  // Of Llama.
  bool has_qkv_bias = false;
  bool has_output_bias = false;
  bool has_mlp_bias = false;
  std::optional<std::int64_t> padding;
  Rope rope;
};

inline Activation read_activation(const Fields& fields, const std::string& key, const std::string& fallback) {
  const auto name = fields.get<std::string>(key, fallback);
  if (name == "silu" || name == "swish") return wf::silu;
  if (name == "relu") return wf::relu;
  if (name == "gelu") return [](const wf::Tensor& x) { return wf::gelu(x); };
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh")
    return [](const wf::Tensor& x) { return wf::gelu(x, wf::Approximate::Tanh); };
  fields.refuse(key, "only silu, swish, relu, gelu, gelu_new, gelu_fast and gelu_pytorch_tanh are supported");
}

inline void read_gpt2(const Fields& fields, ModelConfig& config) {
  fields.only("add_cross_attention", false);
  // transformers takes these for other names of the sizes, and prefers them.
  const auto size = [&](const std::string& key, const std::string& alias) {
    return fields.size(fields.has(alias) ? alias : key);
  };
  config.context = size("n_positions", "max_position_embeddings");
  config.layers = size("n_layer", "num_hidden_layers");
  config.width = size("n_embd", "hidden_size");
  config.heads = config.key_heads = size("n_head", "num_attention_heads");
  if (config.width % config.heads != 0) fields.refuse("n_head", "it must divide n_embd");
  config.head_width = config.width / config.heads;
  config.inner_width = fields.size("n_inner", 4 * config.width);
  config.eps = fields.rate("layer_norm_epsilon", 1e-5);
  config.activation = read_activation(fields, "activation_function", "gelu_new");
  config.embedding_dropout = fields.rate("embd_pdrop", 0.1);
  config.attention_dropout = fields.rate("attn_pdrop", 0.1);
  config.residual_dropout = fields.rate("resid_pdrop", 0.1);
  config.scales_by_width = fields.get<bool>("scale_attn_weights", true);
  config.scales_by_depth = fields.get<bool>("scale_attn_by_inverse_layer_idx", false);
}

inline void read_llama(const Fields& fields, const std::string& type, ModelConfig& config) {
  config.context = fields.size("max_position_embeddings");
  config.layers = fields.size("num_hidden_layers");
  config.width = fields.size("hidden_size");
  config.inner_width = fields.size("intermediate_size");
  config.heads = fields.size("num_attention_heads");
  config.key_heads = fields.size("num_key_value_heads", config.heads);
  if (config.heads % config.key_heads != 0) fields.refuse("num_key_value_heads", "it must divide num_attention_heads");
  config.head_width = fields.size("head_dim", config.width / config.heads);
  if (config.head_width % 2 != 0 || config.head_width > 65'536)
    fields.refuse("head_dim", fmt::format("a head's width of {} must be even and at most 65536", config.head_width));
  config.eps = fields.rate("rms_norm_eps", 1e-6);
  config.activation = read_activation(fields, "hidden_act", "silu");
  config.attention_dropout = fields.rate("attention_dropout", 0);
  if (fields.has("pad_token_id")) config.padding = fields.get<std::int64_t>("pad_token_id");
  if (config.padding && (*config.padding < -config.vocab || *config.padding >= config.vocab))
    fields.refuse("pad_token_id", "it must be less than vocab_size");
  config.rope = read_rope(fields, config.head_width);

  if (type == "llama") {
    config.has_qkv_bias = config.has_output_bias = fields.get<bool>("attention_bias", false);
    config.has_mlp_bias = fields.get<bool>("mlp_bias", false);
  }
  if (type == "qwen2") {
    config.has_qkv_bias = true;
    fields.only("use_sliding_window", false);
  } else if (fields.has("sliding_window") || (type == "mistral" && !fields.json().contains("sliding_window"))) {
    // A window hides nothing of a sequence that fits in it.
    config.context = std::min(config.context, fields.size("sliding_window", 4096));
  }
  for (const Json& layer : fields.json().value("layer_types", Json())) {
    if (layer != "full_attention") fields.refuse("layer_types", "only full_attention is supported");
  }
}

/// Throws for a model that the classes here would compute otherwise than transformers does.
inline ModelConfig read_config(const Fields& fields) {
  const auto type = fields.get<std::string>("model_type");
  if (type != "gpt2" && type != "llama" && type != "mistral" && type != "qwen2")
    fields.refuse("model_type", "only gpt2, llama, mistral and qwen2 are supported");
  for (const std::string key : {"quantization_config", "auto_map", "pruned_heads", "per_layer_config"}) {
    if (fields.has(key) && !fields.json().at(key).empty()) fields.refuse(key, "a model with that is not supported");
  }
  fields.only("is_causal", true);

  ModelConfig config;
  config.is_gpt2 = type == "gpt2";
  config.vocab = fields.size("vocab_size");
  config.is_tied = fields.get<bool>("tie_word_embeddings", config.is_gpt2);
  if (config.is_gpt2) {
    read_gpt2(fields, config);
  } else {
    read_llama(fields, type, config);
  }
  return config;
}

inline Fields config_fields(const std::filesystem::path& folder) {
  if (!is_directory(folder)) fail("there is no folder {}; download the model, and name its folder", folder.string());
  if (!exists(folder / "config.json"))
    fail("{} has no config.json; name a model's folder, or a run's `final` or `step-N`", folder.string());
  return Fields(folder / "config.json");
}

/// The tokens that end a generated text.
inline std::set<std::int64_t> read_stop_tokens(const std::filesystem::path& folder) {
  const std::filesystem::path own = folder / "generation_config.json";
  const Fields fields(exists(own) ? own : folder / "config.json");
  std::set<std::int64_t> tokens;
  // JSON's iterators take a number for a list of one.
  for (const Json& token : fields.json().value("eos_token_id", Json())) {
    if (!token.is_number_integer()) fields.refuse("eos_token_id", "it must be a token or a list of them");
    tokens.insert(token.get<std::int64_t>());
  }
  return tokens;
}

}  // namespace examples
