#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/ops/reduction.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Ops that go by the order of values, or count them.
namespace warmfuse {

/// The middle value, or the lower of two; NaN if there is one. Equal values share the gradient.
Tensor median(const Tensor& x);
/// That along `dim`, and its position, which gets the whole gradient.
ValuesAndIndices median(const Tensor& x, std::int64_t dim, bool keepdim = false);
/// `median` of the values that are not NaN.
Tensor nanmedian(const Tensor& x);
ValuesAndIndices nanmedian(const Tensor& x, std::int64_t dim, bool keepdim = false);
/// The `k`th least value along `dim`, counting from 1.
ValuesAndIndices kthvalue(const Tensor& x, std::int64_t k, std::int64_t dim = -1, bool keepdim = false);
/// The least of the commonest values along `dim`, and its last position.
ValuesAndIndices mode(const Tensor& x, std::int64_t dim = -1, bool keepdim = false);

/// What `quantile` gives between two values.
enum class QuantileMode : std::uint8_t { Linear, Lower, Higher, Midpoint, Nearest };
/// The value below which the share `q` of the elements lie; NaN if there is one. A vector `q` adds a first dimension.
Tensor quantile(const Tensor& x, const Operand& q, std::optional<std::int64_t> dim = {}, bool keepdim = false,
                QuantileMode interpolation = QuantileMode::Linear);
/// `quantile` of the values that are not NaN.
Tensor nanquantile(const Tensor& x, const Operand& q, std::optional<std::int64_t> dim = {}, bool keepdim = false,
                   QuantileMode interpolation = QuantileMode::Linear);

/// Where each value would go among the rising ones of the last dimension of `sorted`: before equal ones, or with
/// `right` after them. Unless `sorted` is a vector, its other dimensions are those of `values`.
Tensor searchsorted(const Tensor& sorted, const Operand& values, bool right = false);
/// `searchsorted` in a vector of `boundaries`.
Tensor bucketize(const Operand& values, const Tensor& boundaries, bool right = false);
/// Whether each element is among `test_elements`.
Tensor isin(const Operand& elements, const Operand& test_elements);
/// The counts in `bins` equal bins from `min` to `max`, or if those are equal, from the least element to the greatest.
Tensor histc(const Tensor& x, std::int64_t bins = 100, double min = 0, double max = 0);

// The size of these results depends on the data, so they read a number, as `item` does.

/// How often each of 0, 1, 2 ... is in a vector of integers, or the sum of its `weights`.
Tensor bincount(const Tensor& x, const Tensor& weights = {}, std::int64_t minlength = 0);

/// What `unique` finds.
struct UniqueElements {
  Tensor values;           ///< They have no gradient.
  Tensor inverse_indices;  ///< For each element of the input, its position in `values`.
  Tensor counts;           ///< How often each value came.
};
/// The distinct elements in rising order, or with `dim` the distinct slices. Each NaN is distinct.
UniqueElements unique(const Tensor& x, std::optional<std::int64_t> dim = {});
/// The same for each run of equal neighbours, in their own order.
UniqueElements unique_consecutive(const Tensor& x, std::optional<std::int64_t> dim = {});

}  // namespace warmfuse

#pragma GCC visibility pop
