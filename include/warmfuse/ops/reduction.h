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
