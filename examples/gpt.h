#pragma once

#include <warmfuse/warmfuse.h>

#include <cstdint>
#include <string>

// GPT-2's architecture, at any size.
namespace examples {

namespace wf = warmfuse;

struct GptConfig {
  std::int64_t vocab = 65;
  /// The longest sequence.
  std::int64_t length = 64;
  std::int64_t width = 128;
  std::int64_t heads = 4;
  std::int64_t layers = 4;
};

/// A pre-norm feed-forward block with a residual.
struct FeedForward : wf::nn::ModuleOf<FeedForward> {
  explicit FeedForward(std::int64_t width, double dropout_p = 0)
      : norm(width), up(width, 4 * width), down(4 * width, width), dropout(dropout_p) {
    register_module("norm", norm);
    register_module("up", up);
    register_module("down", down);
    register_module("dropout", dropout);
  }

  wf::Tensor forward(const wf::Tensor& x) const { return x + dropout(down(dropout(wf::gelu(up(norm(x)))))); }

  wf::nn::LayerNorm norm;
  wf::nn::Linear up;
  wf::nn::Linear down;
  wf::nn::Dropout dropout;
};

/// Causal self-attention, then a feed-forward block.
struct Block : wf::nn::ModuleOf<Block> {
  Block(std::int64_t width, std::int64_t head_count)
      : heads(head_count), norm(width), qkv(width, 3 * width), proj(width, width), ffn(width) {
    if (heads < 1 || width % heads != 0) {
      throw wf::Error("a width of " + std::to_string(width) + " does not split into " + std::to_string(heads) +
                      " heads");
    }
    register_module("norm", norm);
    register_module("qkv", qkv);
    register_module("proj", proj);
    register_module("ffn", ffn);
  }

  /// `x` is [batch, time, width].
  wf::Tensor forward(const wf::Tensor& x) const {
    wf::Tensors parts = qkv(norm(x)).chunk(3, -1);
    for (wf::Tensor& part : parts) part = part.view({x.size(0), x.size(1), heads, -1}).transpose(1, 2);
    const wf::Tensor mixed = wf::scaled_dot_product_attention(parts[0], parts[1], parts[2], {.is_causal = true});
    return ffn(x + proj(mixed.transpose(1, 2).reshape(x.shape())));
  }

  std::int64_t heads;
  wf::nn::LayerNorm norm;
  wf::nn::Linear qkv;
  wf::nn::Linear proj;
  FeedForward ffn;
};

struct Gpt : wf::nn::ModuleOf<Gpt> {
  explicit Gpt(const GptConfig& config)
      : token(config.vocab, config.width), position(config.length, config.width), norm(config.width) {
    for (std::int64_t i = 0; i < config.layers; ++i) blocks.emplace_back<Block>(config.width, config.heads);
    wf::nn::init::normal_(token.weight, 0, 0.02);
    wf::nn::init::normal_(position.weight, 0, 0.02);
    register_module("token", token);
    register_module("position", position);
    register_module("blocks", blocks);
    register_module("norm", norm);
  }

  /// From tokens, [batch, time], to the logits of each next token, [batch, time, vocab].
  wf::Tensor forward(const wf::Tensor& tokens) const {
    const wf::Tensor embedded = token(tokens);
    const wf::Tensor hidden = blocks(embedded + position(wf::arange(tokens.size(1))));
    return wf::linear(norm(hidden), token.weight);  // The output head shares the token embedding.
  }

  /// The cross entropy of the predictions for `tokens` against the tokens that came next.
  wf::Tensor loss(const wf::Tensor& tokens, const wf::Tensor& next,
                  wf::Reduction reduction = wf::Reduction::Mean) const {
    const wf::Tensor logits = forward(tokens).flatten(0, 1);
    return wf::cross_entropy(logits, next.flatten(), {.reduction = reduction});
  }

  wf::nn::Embedding token;
  wf::nn::Embedding position;
  wf::nn::Sequential blocks;
  wf::nn::LayerNorm norm;
};

}  // namespace examples
