#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "warmfuse/warmfuse.h"

// What the random dynamic models and the random loops are made of.
namespace warmfuse::test {

inline constexpr std::int64_t features = 4;
inline constexpr std::int64_t vocabulary = 11;
inline constexpr DType reals = DType::Float64;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::int64_t below(std::int64_t bound) { return static_cast<std::int64_t>(engine_() % bound); }
  double real() { return static_cast<double>(below(2001) - 1000) / 1024 + 1e-3 * static_cast<double>(below(97)); }
  Tensor indices(std::int64_t count, std::int64_t bound) {
    std::vector<std::int64_t> values(count);
    for (std::int64_t& value : values) value = below(bound);
    return tensor(values);
  }
  Tensor data(const Shape& shape) {
    std::vector<double> values(shape.numel());
    for (double& value : values) value = real();
    return tensor(values, shape);
  }

 private:
  std::mt19937_64 engine_;
};

struct Weights {
  Tensor table;
  Tensor square;
  Tensor gates;
  Tensor bias;
  Tensor experts;
  Tensor rare;

  explicit Weights(Dice dice)
      : table(dice.data({vocabulary, features})),
        square(dice.data({features, features})),
        gates(dice.data({2 * features, features})),
        bias(dice.data({features})),
        experts(dice.data({3, features, features})),
        rare(dice.data({features})) {
    for (const Tensor& each : all()) each.requires_grad_();
  }
  Tensors all() const { return {table, square, gates, bias, experts, rare}; }
};

using Layer = std::int64_t;
inline constexpr Layer layers = 45;

/// From some rows of `features` to some rows. The dice are the example's.
Tensor apply_layer(Layer layer, const Tensor& x, const Weights& w, Dice& dice);

/// From the environment.
std::uint64_t number_from(const char* variable, std::uint64_t otherwise);

/// A gradient may be 0 but for rounding, so errors are measured against 1 at least.
void expect_same_step(const Tensors& actual, const Tensors& expected);

}  // namespace warmfuse::test
