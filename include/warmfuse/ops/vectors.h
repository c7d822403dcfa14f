#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Ops on vectors of features: their lengths, their likeness, and bags of them.
namespace warmfuse {

/// `x` divided by its p-norm along `dim`, or by `eps` if that is greater.
Tensor normalize(const Tensor& x, double p = 2, const Dims& dim = 1, double eps = 1e-12);
/// The cosine of the angle between the vectors along `dim`. A length counts as at least `eps`.
Tensor cosine_similarity(const Tensor& a, const Tensor& b, std::int64_t dim = 1, double eps = 1e-8);
/// The p-norm of a - b + eps along the last dimension.
Tensor pairwise_distance(const Tensor& a, const Tensor& b, double p = 2, double eps = 1e-6, bool keepdim = false);
/// For [..., A], [..., B] and a weight of [out, A, B]: each output is a * weight[i] * b + bias[i].
Tensor bilinear(const Tensor& a, const Tensor& b, const Tensor& weight, const Tensor& bias = {});

/// What `embedding_bag` makes of a bag's rows.
enum class BagMode : std::uint8_t { Sum, Mean, Max };

/// The options of `embedding_bag`.
struct EmbeddingBagOptions {
  /// An empty bag gives zeros in each mode.
  BagMode mode = BagMode::Mean;
  /// As for `embedding`.
  bool sparse = false;
  /// Whether the last offset is the end of the last bag.
  bool include_last_offset = false;
  /// A row that counts in no bag.
  std::optional<std::int64_t> padding_idx = {};
};

/// One vector for each bag of rows of `weight`. A matrix of `indices` has a bag in each row. A vector is cut into bags
/// at the rising `offsets`, the first of which is 0. A sum may weigh each index by `per_sample_weights`.
Tensor embedding_bag(const Tensor& indices, const Tensor& weight, const Tensor& offsets = {},
                     const Tensor& per_sample_weights = {}, const EmbeddingBagOptions& options = {});

}  // namespace warmfuse

#pragma GCC visibility pop
