#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/detail/layer.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/functional.h"

#pragma GCC visibility push(default)

// What each module of layers.h holds and computes, in C++ and in Python. Use the public members through that module:
// the classes themselves, and their protected members, are for warmfuse's own use.
namespace warmfuse::nn::definitions {

/// The members of `nn::Linear`.
class Linear : public detail::LayerDefinition {
 public:
  /// From [..., in_features] to [..., out_features].
  Tensor forward(const Tensor& x) const;
  /// Draws weight and bias uniformly within 1 / sqrt(in_features) of 0.
  void reset_parameters() const;

  Tensor weight;  ///< [out_features, in_features].
  Tensor bias;    ///< [out_features], or undefined.

 protected:
  void create(std::int64_t in_features, std::int64_t out_features, bool has_bias);
  void members(auto& visit) {
    visit.parameter("weight", weight);
    visit.parameter("bias", bias);
  }
};

/// The members of `nn::Bilinear`.
class Bilinear : public detail::LayerDefinition {
 public:
  /// From [..., in1_features] and [..., in2_features] to [..., out_features].
  Tensor forward(const Tensor& a, const Tensor& b) const;
  /// Draws weight and bias uniformly within 1 / sqrt(in1_features) of 0.
  void reset_parameters() const;

  Tensor weight;  ///< [out_features, in1_features, in2_features].
  Tensor bias;    ///< [out_features], or undefined.

 protected:
  void create(std::int64_t in1_features, std::int64_t in2_features, std::int64_t out_features, bool has_bias);
  void members(auto& visit) {
    visit.parameter("weight", weight);
    visit.parameter("bias", bias);
  }
};

/// The members of `nn::Embedding`, and the table of `nn::EmbeddingBag`.
class Embedding : public detail::LayerDefinition {
 public:
  /// From integers of [...] to [..., embedding_dim].
  Tensor forward(const Tensor& indices) const;
  /// Draws the table from the standard normal, but for row `padding_idx`, which is zero.
  void reset_parameters() const;

  Tensor weight;  ///< [num_embeddings, embedding_dim].

 protected:
  void create(std::int64_t num_embeddings, std::int64_t embedding_dim, std::optional<std::int64_t> padding_idx,
              bool sparse);
  void members(auto& visit) {
    visit.option("padding_idx", padding_idx_);
    visit.option("sparse", sparse_);
    visit.parameter("weight", weight);
  }

 private:
  std::optional<std::int64_t> padding_idx_;
  bool sparse_ = false;
};

/// The members of `nn::LayerNorm`.
class LayerNorm : public detail::LayerDefinition {
 public:
  /// The shape of `x` must end in `normalized_shape`.
  Tensor forward(const Tensor& x) const;
  /// Sets the weight to ones and the bias to zeros.
  void reset_parameters() const;

  Tensor weight;  ///< Undefined without `elementwise_affine`.
  Tensor bias;    ///< Undefined without that, or without `has_bias`.

 protected:
  void create(const Dims& normalized_shape, double eps, bool elementwise_affine, bool has_bias);
  void members(auto& visit) {
    visit.option("normalized_shape", normalized_shape_);
    visit.option("eps", eps_);
    visit.parameter("weight", weight);
    visit.parameter("bias", bias);
  }

 private:
  Shape normalized_shape_;
  double eps_ = 0;
};

/// The members of `nn::RMSNorm`.
class RMSNorm : public detail::LayerDefinition {
 public:
  /// The shape of `x` must end in `normalized_shape`.
  Tensor forward(const Tensor& x) const;
  /// Sets the weight to ones.
  void reset_parameters() const;

  Tensor weight;  ///< Undefined without `elementwise_affine`.

 protected:
  void create(const Dims& normalized_shape, std::optional<double> eps, bool elementwise_affine);
  void members(auto& visit) {
    visit.option("normalized_shape", normalized_shape_);
    visit.option("eps", eps_);
    visit.parameter("weight", weight);
  }

 private:
  Shape normalized_shape_;
  std::optional<double> eps_;
};

/// The members of `nn::Dropout`.
class Dropout : public detail::LayerDefinition {
 public:
  /// Draws a new mask on each call.
  Tensor forward(const Tensor& x) const { return dropout(x, p_, module_is_training(), mode_); }

 protected:
  void create(double p);
  void members(auto& visit) { visit.option("p", p_); }
  void set_mode(DropoutMode mode) { mode_ = mode; }

 private:
  double p_ = 0;
  DropoutMode mode_ = DropoutMode::UpscaleInTrain;  // PyTorch has no other, and so neither has Python.
};

/// The members of `nn::GELU`.
class GELU : public detail::LayerDefinition {
 public:
  Tensor forward(const Tensor& x) const { return gelu(x, approximate_); }  ///< Elementwise.

 protected:
  void create(Approximate approximate) { approximate_ = approximate; }
  void members(auto& visit) { visit.option("approximate", approximate_); }

 private:
  Approximate approximate_ = {};
};

/// The members of `nn::PReLU`.
class PReLU : public detail::LayerDefinition {
 public:
  /// The channels are along dimension 1.
  Tensor forward(const Tensor& x) const;
  /// Sets each slope to `init`.
  void reset_parameters() const;

  Tensor weight;  ///< [num_parameters].

 protected:
  void create(std::int64_t num_parameters, double init);
  void members(auto& visit) {
    visit.option("init", init_);
    visit.parameter("weight", weight);
  }

 private:
  double init_ = 0;
};

/// The members of a layer that only applies `function`.
template <Tensor (*function)(const Tensor&)>
class Activation : public detail::LayerDefinition {
 public:
  static Tensor forward(const Tensor& x) { return function(x); }  ///< Elementwise.
};

/// The members of `nn::CrossEntropyLoss`.
class CrossEntropyLoss : public detail::LayerDefinition {
 public:
  /// With the shapes of `cross_entropy`.
  Tensor forward(const Tensor& logits, const Tensor& target) const;

  Tensor weight;  ///< A buffer with one weight per class, or undefined.

 protected:
  void create(const Tensor& class_weights, std::int64_t ignore_index, Reduction reduction, double label_smoothing);
  void members(auto& visit) {
    visit.option("ignore_index", ignore_index_);
    visit.option("reduction", reduction_);
    visit.option("label_smoothing", label_smoothing_);
    visit.buffer("weight", weight);
  }

 private:
  std::int64_t ignore_index_ = 0;
  Reduction reduction_ = {};
  double label_smoothing_ = 0;
};

/// The members of `nn::MSELoss`.
class MSELoss : public detail::LayerDefinition {
 public:
  /// With the shapes of `mse_loss`.
  Tensor forward(const Tensor& input, const Tensor& target) const { return mse_loss(input, target, reduction_); }

 protected:
  void create(Reduction reduction) { reduction_ = reduction; }
  void members(auto& visit) { visit.option("reduction", reduction_); }

 private:
  Reduction reduction_ = {};
};

}  // namespace warmfuse::nn::definitions

#pragma GCC visibility pop
