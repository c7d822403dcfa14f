#include "warmfuse/nn/definitions.h"

#include "runtime/gradient/gradient.h"
#include "runtime/nn/first_values.h"
#include "runtime/ops/common.h"
#include "warmfuse/autograd.h"
#include "warmfuse/nn/init.h"
#include "warmfuse/ops/activation.h"
#include "warmfuse/ops/indexing.h"
#include "warmfuse/ops/vectors.h"

namespace warmfuse {

Tensor detail::LayerDefinition::new_parameter(std::string_view layer, const Shape& shape) const {
  ops::check_shape(layer, shape);
  if (!is_floating(parameter_dtype())) fail("{}: needs a floating-point dtype, got {}", layer, parameter_dtype());
  Tensor parameter = runtime::make_state(shape, parameter_dtype(), 0);
  parameter.requires_grad_();
  return parameter;
}

namespace nn::definitions {

void Linear::create(std::int64_t in_features, std::int64_t out_features, bool has_bias) {
  weight = new_parameter("Linear", {out_features, in_features});
  if (has_bias) bias = new_parameter("Linear", {out_features});
}

void Linear::reset_parameters() const { draw_for_fan(weight.size(-1), {weight, bias}); }

Tensor Linear::forward(const Tensor& x) const { return linear(x, weight, bias); }

void Bilinear::create(std::int64_t in1_features, std::int64_t in2_features, std::int64_t out_features, bool has_bias) {
  weight = new_parameter("Bilinear", {out_features, in1_features, in2_features});
  if (has_bias) bias = new_parameter("Bilinear", {out_features});
}

void Bilinear::reset_parameters() const { draw_for_fan(weight.size(1), {weight, bias}); }

Tensor Bilinear::forward(const Tensor& a, const Tensor& b) const { return bilinear(a, b, weight, bias); }

void Embedding::create(std::int64_t num_embeddings, std::int64_t embedding_dim, std::optional<std::int64_t> padding_idx,
                       bool sparse) {
  weight = new_parameter("Embedding", {num_embeddings, embedding_dim});
  if (padding_idx && (*padding_idx < -num_embeddings || *padding_idx >= num_embeddings)) {
    fail("Embedding: padding_idx {} is out of range for {} rows", *padding_idx, num_embeddings);
  }
  if (padding_idx) padding_idx_ = (*padding_idx + num_embeddings) % num_embeddings;
  sparse_ = sparse;
  if (sparse) runtime::accept_rows(weight);
}

void Embedding::reset_parameters() const {
  const GradMode guard = no_grad();
  init::normal_(weight);
  if (padding_idx_) init::zeros_(weight[*padding_idx_]);
}

Tensor Embedding::forward(const Tensor& indices) const { return embedding(indices, weight, padding_idx_, sparse_); }

void LayerNorm::create(const Dims& normalized_shape, double eps, bool elementwise_affine, bool has_bias) {
  normalized_shape_ = normalized_shape;
  eps_ = eps;
  if (elementwise_affine) weight = new_parameter("LayerNorm", normalized_shape);
  if (elementwise_affine && has_bias) bias = new_parameter("LayerNorm", normalized_shape);
}

void LayerNorm::reset_parameters() const {
  fill_if_defined(weight, 1);
  fill_if_defined(bias, 0);
}

Tensor LayerNorm::forward(const Tensor& x) const { return layer_norm(x, normalized_shape_, weight, bias, eps_); }

void RMSNorm::create(const Dims& normalized_shape, std::optional<double> eps, bool elementwise_affine) {
  normalized_shape_ = normalized_shape;
  eps_ = eps;
  if (elementwise_affine) weight = new_parameter("RMSNorm", normalized_shape);
}

void RMSNorm::reset_parameters() const { fill_if_defined(weight, 1); }

Tensor RMSNorm::forward(const Tensor& x) const { return rms_norm(x, normalized_shape_, weight, eps_); }

void Dropout::create(double p) {
  ops::check_probability("Dropout", p);
  p_ = p;
}

void PReLU::create(std::int64_t num_parameters, double init) {
  init_ = init;
  weight = new_parameter("PReLU", {num_parameters});
}

void PReLU::reset_parameters() const { init::constant_(weight, init_); }

Tensor PReLU::forward(const Tensor& x) const { return prelu(x, weight); }

void CrossEntropyLoss::create(const Tensor& class_weights, std::int64_t ignore_index, Reduction reduction,
                              double label_smoothing) {
  weight = class_weights;
  ignore_index_ = ignore_index;
  reduction_ = reduction;
  label_smoothing_ = label_smoothing;
}

Tensor CrossEntropyLoss::forward(const Tensor& logits, const Tensor& target) const {
  return cross_entropy(
      logits, target,
      {.weight = weight, .ignore_index = ignore_index_, .reduction = reduction_, .label_smoothing = label_smoothing_});
}

}  // namespace nn::definitions
}  // namespace warmfuse
