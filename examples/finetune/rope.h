#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>
#include <string>
#include <vector>

#include "fields.h"

namespace examples {

/// Rotary position embeddings: each pair of a head's features turns by its own angle from one position to the next.
struct Rope {
  std::vector<float> angles;
  /// Scales the queries and the keys.
  double magnitude = 1;
};

/// Reads both ways in which config.json has spelt this. A model is stretched to a longer context by slowing its pairs
/// down by a factor. The kinds of scaling differ in which pairs they spare.
inline Rope read_rope(const Fields& config, std::int64_t head_width) {
  const bool is_old = config.has("rope_scaling") && !config.json().at("rope_scaling").empty();
  const std::string section = is_old ? "rope_scaling" : "rope_parameters";
  const Fields fields = config.inside(section);
  config.only("partial_rotary_factor", 1);
  fields.only("partial_rotary_factor", 1);
  for (const std::string kind : {"full_attention", "sliding_attention"}) fields.only(kind, nullptr);
  const double theta = fields.positive("rope_theta", config.positive("rope_theta", 10'000));
  const auto width = static_cast<double>(head_width);
  const auto angle_of = [&](double pair) { return std::pow(theta, -2 * pair / width); };
  const auto context = static_cast<double>(config.size("max_position_embeddings"));
  // The turns that the fastest pair makes in the context of the first training.
  const std::string original = "original_max_position_embeddings";
  const double turns = config.positive(original, fields.positive(original, context)) / (2 * std::numbers::pi);

  Rope rope;
  double factor = 1;
  std::function<double(double)> spared = [](double /*pair*/) { return 0.0; };
  const std::string type_key = fields.has("rope_type") ? "rope_type" : "type";
  const auto type = fields.get<std::string>(type_key, "default");
  if (type == "linear") {
    factor = fields.positive("factor");
  } else if (type == "llama3") {
    factor = fields.positive("factor");
    const double low = fields.positive("low_freq_factor");
    const double high = fields.positive("high_freq_factor");
    spared = [&, low, high](double pair) { return (turns * angle_of(pair) - low) / (high - low); };
  } else if (type == "yarn") {
    factor = fields.positive("factor");
    for (const std::string key : {"mscale", "mscale_all_dim"}) fields.only(key, nullptr);
    fields.only("truncate", true);
    rope.magnitude = fields.positive("attention_factor", 1 + 0.1 * std::log(std::max(factor, 1.0)));
    const auto pair_with = [&](double count) { return width / 2 * std::log(turns / count) / std::log(theta); };
    const double first = std::max(std::floor(pair_with(fields.positive("beta_fast", 32))), 0.0);
    const double last = std::min(std::ceil(pair_with(fields.positive("beta_slow", 1))), width - 1);
    spared = [=](double pair) { return 1 - (pair - first) / (last == first ? 1e-3 : last - first); };
  } else if (type != "default" && type != "dynamic") {  // Dynamic scaling starts only past the context.
    fields.refuse(type_key, "only default, linear, dynamic, yarn and llama3 are supported");
  }
  constexpr double most = 1e6;  // Far past any model's, and far from the end of float32.
  for (std::int64_t i = 0; i < head_width / 2; ++i) {
    const auto pair = static_cast<double>(i);
    const double angle = angle_of(pair);
    const double slowed = std::lerp(angle / factor, angle, std::clamp(spared(pair), 0.0, 1.0));
    if (!(std::abs(slowed) < most) || rope.magnitude > most)
      config.refuse(config.has(section) ? section : "rope_theta", "that gives no usable rotation");
    rope.angles.push_back(static_cast<float>(slowed));
  }
  return rope;
}

}  // namespace examples
