#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// All that a random generator holds. Each random op takes the next count.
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

/// A stream of random numbers apart from the process's. Copies of a handle are the same generator.
class Generator {
 public:
  /// It draws what the process's generator does after `manual_seed(seed)`. The default is PyTorch's.
  explicit Generator(std::uint64_t seed = 67280421310721);

  /// Restarts it from `seed`.
  const Generator& manual_seed(std::uint64_t seed) const;
  /// Its present state.
  RandomState get_state() const;
  /// Restores one.
  void set_state(const RandomState& state) const;

 private:
  friend class GeneratorScope;
  friend Generator default_generator();

  explicit Generator(std::shared_ptr<RandomState> state) : state_(std::move(state)) {}

  std::shared_ptr<RandomState> state_;
};

/// The process's generator.
Generator default_generator();

/// Until the end of the scope, `generator` takes the place of the process's on this thread: for the random ops, the
/// initialisers, dropout, and the three functions above.
class GeneratorScope {
 public:
  [[nodiscard]] explicit GeneratorScope(const Generator& generator);
  GeneratorScope(const GeneratorScope&) = delete;
  GeneratorScope& operator=(const GeneratorScope&) = delete;
  ~GeneratorScope();

 private:
  std::shared_ptr<RandomState> state_;
  const std::shared_ptr<RandomState>* previous_;
};

/// Uniform on [0, 1).
Tensor rand(const Shape& shape, DType dtype = DType::Float32);
/// Normal, with mean 0 and variance 1.
Tensor randn(const Shape& shape, DType dtype = DType::Float32);
/// `rand`, with the shape, the device and by default the dtype of `like`.
Tensor rand_like(const Tensor& like, std::optional<DType> dtype = {});
/// `randn`, likewise.
Tensor randn_like(const Tensor& like, std::optional<DType> dtype = {});
/// Normal, with each element's own mean and standard deviation. Their gradients are 0.
Tensor normal(const Operand& mean, const Operand& stddev);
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
