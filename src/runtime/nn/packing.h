#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "warmfuse/nn/sequences.h"

namespace warmfuse::nn {

/// Where the steps of a packed sequence lie in a padded batch of [T, N, ...], whose longest sequence is first.
class Packing {
 public:
  explicit Packing(std::vector<std::int64_t> batch_sizes) : batch_sizes_(std::move(batch_sizes)) {}
  /// Throws unless the parts of `sequence` fit each other.
  Packing(std::string_view op, const utils::rnn::PackedSequence& sequence);

  std::int64_t steps() const { return std::ssize(batch_sizes_); }
  std::int64_t batch() const { return batch_sizes_.front(); }
  std::vector<std::int64_t> lengths() const;

  /// Bools of [T, N], which are false for padding.
  Tensor mask(Device device) const;
  Tensor pack(const Tensor& padded) const;
  Tensor unpack(const Tensor& data, Scalar fill) const;

 private:
  std::vector<std::int64_t> batch_sizes_;
};

/// `x` with `dim` in that order, or as it is if `order` is undefined.
Tensor reordered(const Tensor& x, std::int64_t dim, const Tensor& order);

}  // namespace warmfuse::nn
