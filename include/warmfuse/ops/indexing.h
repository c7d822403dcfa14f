#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/ops/reduction.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// An index is a tensor of integers. One that is negative or too large is an error, raised when the op runs.
namespace warmfuse {

/// With dim 1, `result[i][j] = x[i][index[i][j]]`.
Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index);
/// The positions of `dim` that a one-dimensional `index` lists.
Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index);
/// The elements at positions of the flattened `x`. A negative one counts from the end.
Tensor take(const Tensor& x, const Tensor& index);
/// `gather`, in which `x` and `index` broadcast along the other dimensions. Without `dim`, both are flattened.
Tensor take_along_dim(const Tensor& x, const Tensor& index, std::optional<std::int64_t> dim = {});
/// A copy of `x` in which, with dim 1, `result[i][index[i][j]] += source[i][j]`.
Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source);
/// A copy of `x` in which, with dim 0, `result[index[i]] += source[i]`.
Tensor index_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source);

// Of several values for one element, these keep the last. As in PyTorch, each gets that element's gradient.

/// A copy of `x` in which, with dim 1, `result[i][index[i][j]] = source[i][j]`.
Tensor scatter(const Tensor& x, std::int64_t dim, const Tensor& index, const Operand& source);
/// A copy of `x` in which, with dim 0, `result[index[i]] = source[i]`.
Tensor index_copy(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source);
/// The same with one value for all. A negative index counts from the end.
Tensor index_fill(const Tensor& x, std::int64_t dim, const Tensor& index, const Operand& value);
/// A copy of `x` with `values`, broadcast, in place of what `x.index(indices)` reads, or added to that.
Tensor index_put(const Tensor& x, const Tensors& indices, const Tensor& values, bool accumulate = false);
/// A copy of `x` with the elements of `source`, one after another, where the bool `mask` holds.
Tensor masked_scatter(const Tensor& x, const Tensor& mask, const Tensor& source);

/// What `scatter_reduce` makes of the values for one element. Ties share the gradient of `Amax` and `Amin`.
enum class ScatterReduction : std::uint8_t { Sum, Prod, Mean, Amax, Amin };
/// `scatter_add` with any `reduction`. Without `include_self`, an element of `x` counts only if the index omits it.
Tensor scatter_reduce(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                      ScatterReduction reduction, bool include_self = true);
/// `index_add`, likewise.
Tensor index_reduce(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                    ScatterReduction reduction, bool include_self = true);

/// The rows of `weight` that `indices` name. Row `padding_idx` gets no gradient. With `sparse`, the gradient of a
/// `weight` that is a leaf holds only those rows.
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<std::int64_t> padding_idx = {},
                 bool sparse = false);

/// The elements in order along `dim`, with their positions. Sorting is stable, and NaN is largest.
ValuesAndIndices sort(const Tensor& x, std::int64_t dim = -1, bool descending = false);
/// Those positions alone.
Tensor argsort(const Tensor& x, std::int64_t dim = -1, bool descending = false);
/// The `k` largest or smallest elements along `dim`, in order.
ValuesAndIndices topk(const Tensor& x, std::int64_t k, std::int64_t dim = -1, bool largest = true);

// The size of these results depends on the data, so they read a count, as `item` does.

/// One row of coordinates for each element that is not 0.
Tensor nonzero(const Tensor& x);
/// The elements where the bool `mask` holds, in one dimension.
Tensor masked_select(const Tensor& x, const Tensor& mask);

}  // namespace warmfuse

#pragma GCC visibility pop
