#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "warmfuse/detail/opaque.h"
#include "warmfuse/nn/module.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/functional.h"

#pragma GCC visibility push(default)

// Each layer calls the op of the same name. Parameters are float32, and start as in PyTorch.
namespace warmfuse::nn {

/// An affine map. Weight and bias start uniform within 1 / sqrt(in_features) of 0.
class Linear : public ModuleOf<Linear> {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, bool has_bias = true);
  /// From [..., in_features] to [..., out_features].
  Tensor forward(const Tensor& x) const;

  Tensor weight;  ///< [out_features, in_features].
  Tensor bias;    ///< [out_features], or undefined.
};

/// A table of vectors that start normal, but for row `padding_idx`, which is zero and is not trained.
/// With `sparse`, its gradient holds only the rows that were looked up, and optimizers update only those.
class Embedding : public ModuleOf<Embedding> {
 public:
  Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim, std::optional<std::int64_t> padding_idx = {},
            bool sparse = false);
  /// From integers of [...] to [..., embedding_dim].
  Tensor forward(const Tensor& indices) const;

  Tensor weight;  ///< [num_embeddings, embedding_dim].

 private:
  std::optional<std::int64_t> padding_idx_;
  bool sparse_;
};

/// Normalises to mean 0 and variance 1. `normalized_shape` is the last size, or the last several.
class LayerNorm : public ModuleOf<LayerNorm> {
 public:
  explicit LayerNorm(const Dims& normalized_shape, double eps = 1e-5, bool elementwise_affine = true,
                     bool has_bias = true);
  /// The shape of `x` must end in `normalized_shape`.
  Tensor forward(const Tensor& x) const;

  Tensor weight;  ///< Starts as ones; undefined without `elementwise_affine`.
  Tensor bias;    ///< Starts as zeros; undefined without that, or without `has_bias`.

 private:
  Shape normalized_shape_;
  double eps_;
};

/// Normalises to a root mean square of 1.
class RMSNorm : public ModuleOf<RMSNorm> {
 public:
  explicit RMSNorm(const Dims& normalized_shape, std::optional<double> eps = {}, bool elementwise_affine = true);
  /// The shape of `x` must end in `normalized_shape`.
  Tensor forward(const Tensor& x) const;

  Tensor weight;  ///< Starts as ones; undefined without `elementwise_affine`.

 private:
  Shape normalized_shape_;
  std::optional<double> eps_;
};

/// Drops elements while the module is in training.
class Dropout : public ModuleOf<Dropout> {
 public:
  explicit Dropout(double p = 0.5, DropoutMode mode = DropoutMode::UpscaleInTrain);
  ~Dropout() override;
  /// Draws a new mask on each call.
  Tensor forward(const Tensor& x) const;

  /// The probability of dropping an element.
  double p() const;
  /// Changes it, to a value in [0, 1].
  void set_p(double p);

 private:
  std::unique_ptr<runtime::Tracked> p_;
  DropoutMode mode_;
};

/// `relu` as a module.
class ReLU : public ModuleOf<ReLU> {
 public:
  static Tensor forward(const Tensor& x) { return relu(x); }  ///< Elementwise.
};

/// `gelu` as a module.
class GELU : public ModuleOf<GELU> {
 public:
  explicit GELU(Approximate approximate = Approximate::None) : approximate_(approximate) {}
  Tensor forward(const Tensor& x) const { return gelu(x, approximate_); }  ///< Elementwise.

 private:
  Approximate approximate_;
};

/// `silu` as a module.
class SiLU : public ModuleOf<SiLU> {
 public:
  static Tensor forward(const Tensor& x) { return silu(x); }  ///< Elementwise.
};

/// `tanh` as a module.
class Tanh : public ModuleOf<Tanh> {
 public:
  static Tensor forward(const Tensor& x) { return tanh(x); }  ///< Elementwise.
};

}  // namespace warmfuse::nn

#pragma GCC visibility pop
