#pragma once

#include <warmfuse/warmfuse.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "model.h"
#include "tokenizer.h"

namespace examples {

struct Sampling {
  /// 0 always takes the likeliest token.
  double temperature = 0.8;
  /// Only so many of the likeliest tokens can be drawn; 0 for all.
  std::int64_t top_k = 50;
};

/// Draws a token, as [1, 1], from its logits, [1, vocab].
inline wf::Tensor draw_token(const wf::Tensor& logits, const Sampling& sampling) {
  if (sampling.temperature == 0) return wf::argmax(logits, 1, true);
  const auto draw = [&](const wf::Tensor& scores) {
    return wf::multinomial(wf::softmax(scores.to(wf::DType::Float32) / sampling.temperature, 1), 1, true);
  };
  if (sampling.top_k == 0 || sampling.top_k >= logits.size(1)) return draw(logits);
  const wf::ValuesAndIndices best = wf::topk(logits, sampling.top_k);
  return wf::gather(best.indices, 1, draw(best.values));
}

/// Lengthens each tensor of the cache, if it has less than `needed` positions. It at least doubles, up to `most`, so
/// few shapes occur.
inline void make_room(KeyValueCache& cache, std::int64_t needed, std::int64_t most) {
  const std::int64_t room = cache.keys[0].size(2);
  if (room >= needed) return;
  const std::int64_t more = std::min(std::max<std::int64_t>(2 * needed, 256), most) - room;
  for (wf::Tensors* tensors : {&cache.keys, &cache.values}) {
    for (wf::Tensor& tensor : *tensors) tensor = wf::pad(tensor, {0, 0, 0, more});
  }
}

/// Continues the prompt by up to `count` tokens. Each is given to `emit`, which returns whether to go on.
inline void generate(const LanguageModel& model, const Tokens& prompt, std::int64_t count, const Sampling& sampling,
                     const std::function<bool(std::int32_t)>& emit) {
  const auto guard = wf::no_grad();
  const ModelConfig& config = model.config();
  KeyValueCache cache;
  for (std::int64_t i = 0; i < config.layers; ++i) {
    for (wf::Tensors* tensors : {&cache.keys, &cache.values})
      tensors->push_back(wf::zeros({1, config.key_heads, 0, config.head_width}));
  }

  // The position is a tensor and the cache keeps its shape, so one program serves token after token.
  const auto next_logits = wf::jit("next_logits",
                                   [&](const wf::Tensor& tokens, const wf::Tensor& positions) {
                                     return model.logits(model(tokens, positions, &cache).select(1, -1));
                                   },
                                   {.capture = wf::Capture::Once});
  const auto draw = wf::jit("draw_token", [&](const wf::Tensor& logits) { return draw_token(logits, sampling); },
                            {.capture = wf::Capture::Once});

  std::vector<std::int64_t> fresh(prompt.begin(), prompt.end());
  std::int64_t length = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    std::vector<std::int64_t> positions(fresh.size());
    for (std::int64_t& position : positions) position = length++;
    make_room(cache, length, std::ssize(prompt) + count);
    const wf::Tensor logits = next_logits(wf::tensor(fresh, {1, std::ssize(fresh)}), wf::tensor(positions));
    fresh = {draw(logits).item<std::int64_t>()};
    if (!emit(static_cast<std::int32_t>(fresh[0]))) return;
  }
}

}  // namespace examples
