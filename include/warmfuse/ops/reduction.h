#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// A reduction runs over `dims`, or over all dimensions if there are none. `keepdim` keeps them with size 1.
namespace warmfuse {

/// Chosen elements, and where they were.
struct ValuesAndIndices {
  Tensor values;   ///< In the dtype of the input.
  Tensor indices;  ///< Their int64 positions along one dimension.
};

/// The sum; bool and integers give int64.
Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// Running sums along `dim`; bool and integers give int64.
Tensor cumsum(const Tensor& x, std::int64_t dim);
/// The product; bool and integers give int64.
Tensor prod(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// Running products along `dim`, likewise. Neither op's gradient divides, so both are right at zeros.
Tensor cumprod(const Tensor& x, std::int64_t dim);
/// log(cumsum(exp(x))), without overflow.
Tensor logcumsumexp(const Tensor& x, std::int64_t dim);
/// The greatest value so far along `dim`, or NaN once there was one, and its last position.
ValuesAndIndices cummax(const Tensor& x, std::int64_t dim);
/// The least value, likewise.
ValuesAndIndices cummin(const Tensor& x, std::int64_t dim);
/// Each element along `dim` less the one before it, `n` times over. On bool, whether they differ.
Tensor diff(const Tensor& x, std::int64_t n = 1, std::int64_t dim = -1);
/// The sum of the values that are not NaN.
Tensor nansum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// Their mean.
Tensor nanmean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// How many elements are not 0.
Tensor count_nonzero(const Tensor& x, const Dims& dims = {});
/// The mean; NaN over no elements.
Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The variance, dividing by the count less `correction`.
Tensor var(const Tensor& x, const Dims& dims = {}, double correction = 1, bool keepdim = false);
/// Its square root.
Tensor std(const Tensor& x, const Dims& dims = {}, double correction = 1, bool keepdim = false);
/// log(sum(exp(x))), without overflow.
Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The vector p-norm. `p` may be 0 (the count of non-zeros) or infinite.
Tensor norm(const Tensor& x, double p = 2, const Dims& dims = {}, bool keepdim = false);
/// Whether any element is not 0.
Tensor any(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// Whether no element is 0.
Tensor all(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

/// The greatest value, or NaN if there is one. Ties share the gradient. No elements is an error.
Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The least value, likewise.
Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// `amax` over all dimensions, except that NaNs too share the gradient.
Tensor max(const Tensor& x);
/// `amin` over all dimensions, likewise.
Tensor min(const Tensor& x);
/// The first greatest value along `dim`, which gets the whole gradient, and its position.
ValuesAndIndices max(const Tensor& x, std::int64_t dim, bool keepdim = false);
/// The first least value, likewise.
ValuesAndIndices min(const Tensor& x, std::int64_t dim, bool keepdim = false);
/// The position of the first greatest value or NaN; without `dim`, in the flattened tensor.
Tensor argmax(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false);
/// That of the first least value or NaN.
Tensor argmin(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false);

}  // namespace warmfuse

#pragma GCC visibility pop
