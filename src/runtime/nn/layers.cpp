#include "warmfuse/nn/layers.h"

#include <cmath>

#include "runtime/gradient/gradient.h"
#include "runtime/ops/common.h"
#include "warmfuse/nn/init.h"
#include "warmfuse/ops/indexing.h"

namespace warmfuse::nn {
namespace {

Tensor make_parameter(std::string_view layer, const Shape& shape, double value = 0) {
  ops::check_shape(layer, shape);
  return runtime::make_state(shape, DType::Float32, value);
}

}  // namespace

Linear::Linear(std::int64_t in_features, std::int64_t out_features, bool has_bias)
    : weight(make_parameter("Linear", {out_features, in_features})) {
  const double bound = in_features > 0 ? 1 / std::sqrt(static_cast<double>(in_features)) : 0;
  init::uniform_(weight, -bound, bound);
  if (has_bias) {
    bias = make_parameter("Linear", {out_features});
    init::uniform_(bias, -bound, bound);
  }
  register_parameter("weight", weight);
  register_parameter("bias", bias);
}

Tensor Linear::forward(const Tensor& x) const { return linear(x, weight, bias); }

Embedding::Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim, std::optional<std::int64_t> padding_idx,
                     bool sparse)
    : weight(make_parameter("Embedding", {num_embeddings, embedding_dim})), padding_idx_(padding_idx), sparse_(sparse) {
  if (padding_idx && (*padding_idx < -num_embeddings || *padding_idx >= num_embeddings)) {
    fail("Embedding: padding_idx {} is out of range for {} rows", *padding_idx, num_embeddings);
  }
  init::normal_(weight);
  if (padding_idx) {
    const std::int64_t row = (*padding_idx + num_embeddings) % num_embeddings;
    weight.assign_slice_(0, row, row + 1, 0);
  }
  register_parameter("weight", weight);
  if (sparse) runtime::accept_rows(weight);
}

Tensor Embedding::forward(const Tensor& indices) const { return embedding(indices, weight, padding_idx_, sparse_); }

LayerNorm::LayerNorm(const Dims& normalized_shape, double eps, bool elementwise_affine, bool has_bias)
    : normalized_shape_(normalized_shape), eps_(eps) {
  if (elementwise_affine) weight = make_parameter("LayerNorm", normalized_shape, 1);
  if (elementwise_affine && has_bias) bias = make_parameter("LayerNorm", normalized_shape);
  register_parameter("weight", weight);
  register_parameter("bias", bias);
}

Tensor LayerNorm::forward(const Tensor& x) const { return layer_norm(x, normalized_shape_, weight, bias, eps_); }

RMSNorm::RMSNorm(const Dims& normalized_shape, std::optional<double> eps, bool elementwise_affine)
    : normalized_shape_(normalized_shape), eps_(eps) {
  if (elementwise_affine) weight = make_parameter("RMSNorm", normalized_shape, 1);
  register_parameter("weight", weight);
}

Tensor RMSNorm::forward(const Tensor& x) const { return rms_norm(x, normalized_shape_, weight, eps_); }

Dropout::Dropout(double p, DropoutMode mode)
    : p_(std::make_unique<runtime::Tracked>("a dropout probability", p)), mode_(mode) {
  ops::check_probability("Dropout", p);
}

Dropout::~Dropout() = default;

Tensor Dropout::forward(const Tensor& x) const { return dropout(x, p(), is_training(), mode_); }

double Dropout::p() const { return p_->get(); }

void Dropout::set_p(double p) {
  ops::check_probability("Dropout", p);
  p_->set(p);
}

}  // namespace warmfuse::nn
