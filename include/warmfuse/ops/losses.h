#pragma once

#include <cstdint>

#include "warmfuse/ops/functional.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// The losses beyond the common ones of functional.h. An undefined tensor stands for an argument that is left out.
namespace warmfuse {

/// The cross entropy of probabilities against targets, both in [0, 1]. A logarithm counts as at least -100.
Tensor binary_cross_entropy(const Tensor& input, const Tensor& target, const Tensor& weight = {},
                            Reduction reduction = Reduction::Mean);

/// `Reduction`, or the sum divided by the size of the first dimension.
enum class KlReduction : std::uint8_t { None, Mean, Sum, BatchMean };

/// target * (log(target) - input), for an input of log-probabilities. With `log_target` the target is such too.
Tensor kl_div(const Tensor& input, const Tensor& target, KlReduction reduction = KlReduction::Mean,
              bool log_target = false);

/// The options of `poisson_nll_loss`.
struct PoissonNllOptions {
  bool log_input = true;                  ///< Whether the input is the logarithm of the rate.
  bool full = false;                      ///< Adds Stirling's form of log(target!).
  double eps = 1e-8;                      ///< Added to a rate before its logarithm is taken.
  Reduction reduction = Reduction::Mean;  ///< What the loss returns.
};

/// The negated log-likelihood of counts under Poisson distributions.
Tensor poisson_nll_loss(const Tensor& input, const Tensor& target, const PoissonNllOptions& options = {});

/// The options of `gaussian_nll_loss`.
struct GaussianNllOptions {
  bool full = false;                      ///< Adds the constant term.
  double eps = 1e-6;                      ///< The least variance.
  Reduction reduction = Reduction::Mean;  ///< What the loss returns.
};

/// The negated log-likelihood under normal distributions. `variance` may lack the last dimension, or one's size.
Tensor gaussian_nll_loss(const Tensor& input, const Tensor& target, const Operand& variance,
                         const GaussianNllOptions& options = {});

// The targets of these are 1 or -1.

/// log(1 + exp(-target * input)).
Tensor soft_margin_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);
/// The input for a target of 1, else max(0, margin - input).
Tensor hinge_embedding_loss(const Tensor& input, const Tensor& target, double margin = 1,
                            Reduction reduction = Reduction::Mean);
/// max(0, margin - target * (a - b)).
Tensor margin_ranking_loss(const Tensor& a, const Tensor& b, const Tensor& target, double margin = 0,
                           Reduction reduction = Reduction::Mean);
/// For the cosine of each pair of rows: 1 - cosine for a target of 1, else max(0, cosine - margin).
Tensor cosine_embedding_loss(const Tensor& a, const Tensor& b, const Tensor& target, double margin = 0,
                             Reduction reduction = Reduction::Mean);

// These take scores of [N, C] or [C], and average over the classes.

/// The options of `multi_margin_loss`.
struct MultiMarginOptions {
  std::int64_t p = 1;                     ///< The power of each term: 1 or 2.
  double margin = 1;                      ///< By how much the target's score should lead.
  Tensor weight = {};                     ///< One weight per class.
  Reduction reduction = Reduction::Mean;  ///< What the loss returns.
};

/// The hinge loss of each other class against the row's target class.
Tensor multi_margin_loss(const Tensor& input, const Tensor& target, const MultiMarginOptions& options = {});
/// The same against several classes, which each row of `target` lists up to its first -1.
Tensor multilabel_margin_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);
/// The binary cross entropy of each class's logit against a target of 0 or 1.
Tensor multilabel_soft_margin_loss(const Tensor& input, const Tensor& target, const Tensor& weight = {},
                                   Reduction reduction = Reduction::Mean);

/// The options of `triplet_margin_loss`.
struct TripletMarginOptions {
  double margin = 1;                      ///< By how much the negative should be further away.
  double p = 2;                           ///< As for `pairwise_distance`.
  double eps = 1e-6;                      ///< As for `pairwise_distance`.
  bool swap = false;                      ///< Takes the negative's distance to the positive, if that is less.
  Reduction reduction = Reduction::Mean;  ///< What the loss returns.
};

/// max(0, margin + distance(anchor, positive) - distance(anchor, negative)).
Tensor triplet_margin_loss(const Tensor& anchor, const Tensor& positive, const Tensor& negative,
                           const TripletMarginOptions& options = {});

}  // namespace warmfuse

#pragma GCC visibility pop
