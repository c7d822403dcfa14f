#pragma once

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Probability distributions, as in `torch.distributions`. Their parameters are tensors, so one object is a batch of
// distributions, and `log_prob`, `entropy` and `rsample` have gradients. With `validate_args`, a parameter or a value
// that is out of range is an error, raised when the ops run.
namespace warmfuse::distributions {

/// The normal distribution.
class Normal {
 public:
  /// The mean and the standard deviation broadcast against each other.
  Normal(const Operand& loc, const Operand& scale, bool validate_args = true);

  const Tensor& loc() const { return parameters_[0]; }        ///< The mean.
  const Tensor& scale() const { return parameters_[1]; }      ///< The standard deviation.
  const Shape& batch_shape() const { return loc().shape(); }  ///< The shape of one sample.
  Tensor variance() const;                                    ///< The square of `scale`.
  Tensor entropy() const;                                     ///< In nats.

  /// Draws, with `sample_shape` before the batch's dimensions.
  Tensor sample(const Shape& sample_shape = {}) const;
  /// Draws through which gradients reach the parameters.
  Tensor rsample(const Shape& sample_shape = {}) const;
  /// The logarithm of the density.
  Tensor log_prob(const Tensor& value) const;
  /// The probability of at most `value`.
  Tensor cdf(const Tensor& value) const;
  /// Its inverse.
  Tensor icdf(const Tensor& probability) const;

 private:
  Tensors parameters_;
  bool validates_;
};

/// The parameters of a distribution of discrete values. Give one of the two: `Categorical({.logits = scores})`.
struct Chances {
  Tensor probs = {};   ///< Probabilities.
  Tensor logits = {};  ///< Or what `softmax` or `sigmoid` makes those of.
};

/// A choice among the positions of the last dimension.
class Categorical {
 public:
  /// The probabilities need not add up to 1.
  explicit Categorical(const Chances& chances, bool validate_args = true);

  Tensor probs() const;       ///< They add up to 1.
  Tensor logits() const;      ///< Their logarithms.
  Shape batch_shape() const;  ///< All but the last dimension.
  Tensor mode() const;        ///< The likeliest position.
  Tensor entropy() const;     ///< In nats.

  /// Draws int64 positions, with `sample_shape` before the batch's dimensions.
  Tensor sample(const Shape& sample_shape = {}) const;
  /// The logarithm of the probability of each position.
  Tensor log_prob(const Tensor& value) const;

 private:
  Chances chances_;
};

/// 1 with a probability, and else 0.
class Bernoulli {
 public:
  explicit Bernoulli(Chances chances, bool validate_args = true);

  Tensor probs() const;       ///< The probability of 1, which is the mean.
  Tensor logits() const;      ///< The logarithm of its odds.
  Shape batch_shape() const;  ///< The shape of one sample.
  Tensor mode() const;        ///< The likelier value; NaN if neither is.
  Tensor variance() const;    ///< probs * (1 - probs).
  Tensor entropy() const;     ///< In nats.

  /// Draws, in the parameter's dtype, with `sample_shape` before the batch's dimensions.
  Tensor sample(const Shape& sample_shape = {}) const;
  /// The logarithm of the probability of each value.
  Tensor log_prob(const Tensor& value) const;

 private:
  Chances chances_;
  bool validates_;
};

/// The mean of `p.log_prob(x) - q.log_prob(x)` over the draws of `p`.
Tensor kl_divergence(const Normal& p, const Normal& q);
Tensor kl_divergence(const Categorical& p, const Categorical& q);
Tensor kl_divergence(const Bernoulli& p, const Bernoulli& q);

}  // namespace warmfuse::distributions

#pragma GCC visibility pop
