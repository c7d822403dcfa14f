#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "warmfuse/detail/layer.h"
#include "warmfuse/detail/op_layer.h"
#include "warmfuse/detail/opaque.h"
#include "warmfuse/nn/definitions.h"
#include "warmfuse/nn/module.h"
#include "warmfuse/ops/layout.h"
#include "warmfuse/ops/vectors.h"

#pragma GCC visibility push(default)

// The layers' constructors. definitions.h has each one's tensors, `forward` and `reset_parameters`. Parameters are
// float32, and start as in PyTorch.
namespace warmfuse::nn {

/// An affine map, with a `weight` and a `bias`.
class Linear : public detail::Layer<Linear, definitions::Linear> {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, bool has_bias = true) {
    build(in_features, out_features, has_bias);
  }
};

/// `bilinear`, with a `weight` and a `bias`.
class Bilinear : public detail::Layer<Bilinear, definitions::Bilinear> {
 public:
  Bilinear(std::int64_t in1_features, std::int64_t in2_features, std::int64_t out_features, bool has_bias = true) {
    build(in1_features, in2_features, out_features, has_bias);
  }
};

/// A table of vectors, its `weight`. Row `padding_idx` is zero and is not trained.
/// With `sparse`, its gradient holds only the rows that were looked up, and optimizers update only those.
class Embedding : public detail::Layer<Embedding, definitions::Embedding> {
 public:
  Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim, std::optional<std::int64_t> padding_idx = {},
            bool sparse = false) {
    build(num_embeddings, embedding_dim, padding_idx, sparse);
  }
};

/// Such a table, which gives one vector for each bag of indices.
class EmbeddingBag : public detail::Layer<EmbeddingBag, definitions::Embedding> {
 public:
  EmbeddingBag(std::int64_t num_embeddings, std::int64_t embedding_dim, const EmbeddingBagOptions& options = {})
      : options_(options) {
    build(num_embeddings, embedding_dim, options.padding_idx, options.sparse);
  }
  /// With the arguments of `embedding_bag`.
  Tensor forward(const Tensor& indices, const Tensor& offsets = {}, const Tensor& per_sample_weights = {}) const {
    return embedding_bag(indices, weight, offsets, per_sample_weights, options_);
  }

 private:
  EmbeddingBagOptions options_;
};

/// Normalises to mean 0 and variance 1. `normalized_shape` is the last size, or the last several.
class LayerNorm : public detail::Layer<LayerNorm, definitions::LayerNorm> {
 public:
  explicit LayerNorm(const Dims& normalized_shape, double eps = 1e-5, bool elementwise_affine = true,
                     bool has_bias = true) {
    build(normalized_shape, eps, elementwise_affine, has_bias);
  }
};

/// Normalises to a root mean square of 1.
class RMSNorm : public detail::Layer<RMSNorm, definitions::RMSNorm> {
 public:
  explicit RMSNorm(const Dims& normalized_shape, std::optional<double> eps = {}, bool elementwise_affine = true) {
    build(normalized_shape, eps, elementwise_affine);
  }
};

/// Drops elements while the module is in training.
class Dropout : public detail::Layer<Dropout, definitions::Dropout> {
 public:
  explicit Dropout(double p = 0.5, DropoutMode mode = DropoutMode::UpscaleInTrain);
  ~Dropout() override;
  /// Draws a new mask on each call.
  Tensor forward(const Tensor& x) const;  // NOLINT(bugprone-derived-method-shadowing-base-method): it calls that one.

  /// The probability of dropping an element.
  double p() const;
  /// Changes it, to a value in [0, 1].
  void set_p(double p);

 private:
  std::unique_ptr<runtime::Tracked> tracked_p_;
};

/// `gelu` as a module.
class GELU : public detail::Layer<GELU, definitions::GELU> {
 public:
  explicit GELU(Approximate approximate = Approximate::None) { build(approximate); }
};

/// `prelu`, with its slopes as the `weight`.
class PReLU : public detail::Layer<PReLU, definitions::PReLU> {
 public:
  explicit PReLU(std::int64_t num_parameters = 1, double init = 0.25) { build(num_parameters, init); }
};

/// `relu` as a module.
class ReLU : public detail::Layer<ReLU, definitions::Activation<relu>> {};
/// `sigmoid` as a module.
class Sigmoid : public detail::Layer<Sigmoid, definitions::Activation<sigmoid>> {};
/// `silu` as a module.
class SiLU : public detail::Layer<SiLU, definitions::Activation<silu>> {};
/// `tanh` as a module.
class Tanh : public detail::Layer<Tanh, definitions::Activation<tanh>> {};

/// Stands where a layer is left out.
class Identity : public ModuleOf<Identity> {
 public:
  static Tensor forward(const Tensor& x) { return x; }  ///< The same tensor.
};

/// `flatten` as a module.
class Flatten : public detail::OpLayer<flatten, std::int64_t, std::int64_t> {
 public:
  explicit Flatten(std::int64_t start_dim = 1, std::int64_t end_dim = -1) : OpLayer(start_dim, end_dim) {}
};

/// `unflatten` as a module.
class Unflatten : public detail::OpLayer<unflatten, std::int64_t, Shape> {
 public:
  Unflatten(std::int64_t dim, const Shape& sizes) : OpLayer(dim, sizes) {}
};

/// `cosine_similarity` as a module.
class CosineSimilarity : public detail::OpLayer<cosine_similarity, std::int64_t, double> {
 public:
  explicit CosineSimilarity(std::int64_t dim = 1, double eps = 1e-8) : OpLayer(dim, eps) {}
};

/// `pairwise_distance` as a module.
class PairwiseDistance : public detail::OpLayer<pairwise_distance, double, double, bool> {
 public:
  explicit PairwiseDistance(double p = 2, double eps = 1e-6, bool keepdim = false) : OpLayer(p, eps, keepdim) {}
};

/// `cross_entropy` as a module. The classes' `weight` is a buffer.
class CrossEntropyLoss : public detail::Layer<CrossEntropyLoss, definitions::CrossEntropyLoss> {
 public:
  explicit CrossEntropyLoss(const CrossEntropyOptions& options = {}) {
    build(options.weight, options.ignore_index, options.reduction, options.label_smoothing);
  }
};

/// `mse_loss` as a module.
class MSELoss : public detail::Layer<MSELoss, definitions::MSELoss> {
 public:
  explicit MSELoss(Reduction reduction = Reduction::Mean) { build(reduction); }
};

}  // namespace warmfuse::nn

#pragma GCC visibility pop
