#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// A reduction runs over `dims`, or over all dimensions if there are none. `keepdim` keeps them with size 1.
namespace warmfuse {

/// Chosen elements, and their int64 positions along one dimension.
struct ValuesAndIndices {
  Tensor values;
  Tensor indices;
};

/// Bool and integers sum to int64.
Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// Running sums along `dim`; bool and integers give int64.
Tensor cumsum(const Tensor& x, std::int64_t dim);
/// NaN over no elements.
Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The variance and its root, dividing by the count less `correction`.
Tensor var(const Tensor& x, const Dims& dims = {}, double correction = 1, bool keepdim = false);
Tensor std(const Tensor& x, const Dims& dims = {}, double correction = 1, bool keepdim = false);
/// log(sum(exp(x))), without overflow.
Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
/// The vector p-norm. `p` may be 0 (the count of non-zeros) or infinite.
Tensor norm(const Tensor& x, double p = 2, const Dims& dims = {}, bool keepdim = false);
/// Whether any element, or every element, is not 0.
Tensor any(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor all(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

/// The extreme value, or NaN if there is one. Ties share the gradient. No elements is an error.
Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor max(const Tensor& x);
Tensor min(const Tensor& x);
/// The first extreme value along `dim`, which gets the whole gradient, and its position.
ValuesAndIndices max(const Tensor& x, std::int64_t dim, bool keepdim = false);
ValuesAndIndices min(const Tensor& x, std::int64_t dim, bool keepdim = false);
/// The position of the first extreme value or NaN; without `dim`, in the flattened tensor.
Tensor argmax(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false);
Tensor argmin(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false);

}  // namespace warmfuse

#pragma GCC visibility pop
