#pragma once

#include <cstdint>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// All that the process's random generator holds. Each random op takes the next count.
struct RandomState {
  std::uint64_t seed = 0;     ///< As given to `manual_seed`.
  std::uint64_t counter = 0;  ///< The counts taken since then.

  friend bool operator==(const RandomState&, const RandomState&) = default;
};

/// Restarts the generator from `seed`. Without it, each run has another seed, which the ranks of a job share. A forked
/// child gets a seed of its own, made from its parent's.
void manual_seed(std::uint64_t seed);
/// The generator's present state.
RandomState get_rng_state();
/// Restores one, to draw the same numbers again.
void set_rng_state(const RandomState& state);

/// Uniform on [0, 1).
Tensor rand(const Shape& shape, DType dtype = DType::Float32);
/// Normal, with mean 0 and variance 1.
Tensor randn(const Shape& shape, DType dtype = DType::Float32);
/// Uniform integers in [low, high).
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, DType dtype = DType::Int64);
Tensor randint(std::int64_t high, const Shape& shape, DType dtype = DType::Int64);
/// A random order of 0 .. n - 1.
Tensor randperm(std::int64_t n);
/// 1 with each element's probability, else 0.
Tensor bernoulli(const Tensor& probabilities);
/// Draws `num_samples` indices from each row of non-negative weights.
Tensor multinomial(const Tensor& weights, std::int64_t num_samples, bool replacement = false);

}  // namespace warmfuse

#pragma GCC visibility pop
