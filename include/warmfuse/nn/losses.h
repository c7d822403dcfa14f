#pragma once

#include <cstdint>

#include "warmfuse/detail/op_layer.h"
#include "warmfuse/ops/functional.h"
#include "warmfuse/ops/losses.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// The options of `ctc_loss`.
struct CtcOptions {
  std::int64_t blank = 0;                 ///< The class that stands for no label.
  Reduction reduction = Reduction::Mean;  ///< The mean first divides each loss by the length of its target.
  bool zero_infinity = false;             ///< Gives 0 for a target that no alignment fits.
};

/// The connectionist temporal classification loss of log-probabilities of [T, N, C] or [T, C]. `targets` are padded to
/// [N, S], or lie end to end, in which case their lengths are read. As PyTorch's, the gradient is meant to pass through
/// a `log_softmax`.
Tensor ctc_loss(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                const Tensor& target_lengths, const CtcOptions& options = {});

// The losses beyond those of layers.h. Their weights are buffers.
namespace nn {

/// `l1_loss` as a module.
class L1Loss : public detail::OpLayer<l1_loss, Reduction> {
 public:
  explicit L1Loss(Reduction reduction = Reduction::Mean) : OpLayer(reduction) {}
};

/// `smooth_l1_loss` as a module.
class SmoothL1Loss : public detail::OpLayer<smooth_l1_loss, Reduction, double> {
 public:
  explicit SmoothL1Loss(Reduction reduction = Reduction::Mean, double beta = 1) : OpLayer(reduction, beta) {}
};

/// `huber_loss` as a module.
class HuberLoss : public detail::OpLayer<huber_loss, Reduction, double> {
 public:
  explicit HuberLoss(Reduction reduction = Reduction::Mean, double delta = 1) : OpLayer(reduction, delta) {}
};

/// `nll_loss` as a module.
class NLLLoss : public detail::OpLayer<nll_loss, NllLossOptions> {
 public:
  explicit NLLLoss(const NllLossOptions& options = {}) : OpLayer(options) {
    register_buffer("weight", first_option().weight);
  }
};

/// `binary_cross_entropy` as a module.
class BCELoss : public detail::OpLayer<binary_cross_entropy, Tensor, Reduction> {
 public:
  explicit BCELoss(const Tensor& weight = {}, Reduction reduction = Reduction::Mean) : OpLayer(weight, reduction) {
    register_buffer("weight", first_option());
  }
};

/// `binary_cross_entropy_with_logits` as a module.
class BCEWithLogitsLoss : public detail::OpLayer<binary_cross_entropy_with_logits, BceWithLogitsOptions> {
 public:
  explicit BCEWithLogitsLoss(const BceWithLogitsOptions& options = {}) : OpLayer(options) {
    register_buffer("weight", first_option().weight);
    register_buffer("pos_weight", first_option().pos_weight);
  }
};

/// `kl_div` as a module.
class KLDivLoss : public detail::OpLayer<kl_div, KlReduction, bool> {
 public:
  explicit KLDivLoss(KlReduction reduction = KlReduction::Mean, bool log_target = false)
      : OpLayer(reduction, log_target) {}
};

/// `poisson_nll_loss` as a module.
class PoissonNLLLoss : public detail::OpLayer<poisson_nll_loss, PoissonNllOptions> {
 public:
  explicit PoissonNLLLoss(const PoissonNllOptions& options = {}) : OpLayer(options) {}
};

/// `gaussian_nll_loss` as a module.
class GaussianNLLLoss : public detail::OpLayer<gaussian_nll_loss, GaussianNllOptions> {
 public:
  explicit GaussianNLLLoss(const GaussianNllOptions& options = {}) : OpLayer(options) {}
};

/// `soft_margin_loss` as a module.
class SoftMarginLoss : public detail::OpLayer<soft_margin_loss, Reduction> {
 public:
  explicit SoftMarginLoss(Reduction reduction = Reduction::Mean) : OpLayer(reduction) {}
};

/// `hinge_embedding_loss` as a module.
class HingeEmbeddingLoss : public detail::OpLayer<hinge_embedding_loss, double, Reduction> {
 public:
  explicit HingeEmbeddingLoss(double margin = 1, Reduction reduction = Reduction::Mean) : OpLayer(margin, reduction) {}
};

/// `margin_ranking_loss` as a module.
class MarginRankingLoss : public detail::OpLayer<margin_ranking_loss, double, Reduction> {
 public:
  explicit MarginRankingLoss(double margin = 0, Reduction reduction = Reduction::Mean) : OpLayer(margin, reduction) {}
};

/// `cosine_embedding_loss` as a module.
class CosineEmbeddingLoss : public detail::OpLayer<cosine_embedding_loss, double, Reduction> {
 public:
  explicit CosineEmbeddingLoss(double margin = 0, Reduction reduction = Reduction::Mean) : OpLayer(margin, reduction) {}
};

/// `multi_margin_loss` as a module.
class MultiMarginLoss : public detail::OpLayer<multi_margin_loss, MultiMarginOptions> {
 public:
  explicit MultiMarginLoss(const MultiMarginOptions& options = {}) : OpLayer(options) {
    register_buffer("weight", first_option().weight);
  }
};

/// `multilabel_margin_loss` as a module.
class MultiLabelMarginLoss : public detail::OpLayer<multilabel_margin_loss, Reduction> {
 public:
  explicit MultiLabelMarginLoss(Reduction reduction = Reduction::Mean) : OpLayer(reduction) {}
};

/// `multilabel_soft_margin_loss` as a module.
class MultiLabelSoftMarginLoss : public detail::OpLayer<multilabel_soft_margin_loss, Tensor, Reduction> {
 public:
  explicit MultiLabelSoftMarginLoss(const Tensor& weight = {}, Reduction reduction = Reduction::Mean)
      : OpLayer(weight, reduction) {
    register_buffer("weight", first_option());
  }
};

/// `triplet_margin_loss` as a module.
class TripletMarginLoss : public detail::OpLayer<triplet_margin_loss, TripletMarginOptions> {
 public:
  explicit TripletMarginLoss(const TripletMarginOptions& options = {}) : OpLayer(options) {}
};

/// `ctc_loss` as a module.
class CTCLoss : public detail::OpLayer<ctc_loss, CtcOptions> {
 public:
  explicit CTCLoss(const CtcOptions& options = {}) : OpLayer(options) {}
};

}  // namespace nn
}  // namespace warmfuse

#pragma GCC visibility pop
