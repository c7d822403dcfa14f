#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

// Views. A view shares its elements with its base, so each sees what is written to the other.

/// The same elements in row-major order. One size may be -1, and is inferred. It is a copy where PyTorch's is:
/// when it merges dimensions that an earlier view has parted, as a transpose does.
Tensor reshape(const Tensor& x, const Shape& shape);
/// `reshape` that is always a view, on any layout.
Tensor view(const Tensor& x, const Shape& shape);
/// Merges the dimensions from `start_dim` to `end_dim`, both included, by `reshape`.
Tensor flatten(const Tensor& x, std::int64_t start_dim = 0, std::int64_t end_dim = -1);
/// Splits one dimension into `sizes`, of which one may be -1.
Tensor unflatten(const Tensor& x, std::int64_t dim, const Shape& sizes);
/// Drops those of `dims` (by default, of all dimensions) that have size 1.
Tensor squeeze(const Tensor& x, const Dims& dims = {});
/// Inserts a dimension of size 1.
Tensor unsqueeze(const Tensor& x, std::int64_t dim);
/// Dimension i of the result is dimension `dims[i]` of `x`.
Tensor permute(const Tensor& x, const Shape& dims);
/// Swaps two dimensions.
Tensor transpose(const Tensor& x, std::int64_t dim0, std::int64_t dim1);
/// Transposes a matrix; vectors and 0-d tensors stay as they are.
Tensor t(const Tensor& x);
/// Stretches dimensions of size 1 and adds leading ones. A size of -1 keeps that dimension. A view that repeats
/// elements refuses writes.
Tensor expand(const Tensor& x, const Shape& shape);
/// Python's `start:end:step` along `dim`: negative bounds count from the end, and all are clipped.
Tensor slice(const Tensor& x, std::int64_t dim, std::int64_t start, std::int64_t end = to_end, std::int64_t step = 1);
/// `length` elements from `start`, all of which must exist.
Tensor narrow(const Tensor& x, std::int64_t dim, std::int64_t start, std::int64_t length);
/// One position of `dim`, which is dropped.
Tensor select(const Tensor& x, std::int64_t dim, std::int64_t index);
/// Parts of `size` elements along `dim`; the last may be shorter.
Tensors split(const Tensor& x, std::int64_t size, std::int64_t dim = 0);
/// Parts of the given sizes, which add up to the size of `dim`.
Tensors split_with_sizes(const Tensor& x, const std::vector<std::int64_t>& sizes, std::int64_t dim = 0);
/// At most `chunks` parts of equal size, but for the last.
Tensors chunk(const Tensor& x, std::int64_t chunks, std::int64_t dim = 0);
/// `select` at every position of `dim`.
Tensors unbind(const Tensor& x, std::int64_t dim = 0);

// New tensors.

/// A dense copy, through which gradients flow.
Tensor clone(const Tensor& x);
/// `x` itself if `x.is_contiguous()`, and otherwise a copy that is. No op needs it.
Tensor contiguous(const Tensor& x);
/// Reverses the order along each of `dims`.
Tensor flip(const Tensor& x, const Dims& dims);
/// Moves elements `shift` places along `dim`; those that leave at one end enter at the other.
Tensor roll(const Tensor& x, std::int64_t shift, std::int64_t dim);
/// Joins tensors along an existing dimension.
Tensor cat(const Tensors& tensors, std::int64_t dim = 0);
/// Joins tensors of one shape along a new dimension.
Tensor stack(const Tensors& tensors, std::int64_t dim = 0);
/// Pads with `value`. `widths` holds (before, after) pairs, the last dimension's first; a negative width crops.
Tensor pad(const Tensor& x, const std::vector<std::int64_t>& widths, Scalar value = 0);
/// Tiles `x`, `repeats[i]` times along dimension i. Extra entries add leading dimensions.
Tensor repeat(const Tensor& x, const Shape& repeats);
/// Repeats each element `repeats` times in a row along `dim`.
Tensor repeat_interleave(const Tensor& x, std::int64_t repeats, std::int64_t dim);
/// The same with a count for each position of `dim`. It reads their sum, unless that is given as `output_size`.
Tensor repeat_interleave(const Tensor& x, const Tensor& repeats, std::int64_t dim,
                         std::optional<std::int64_t> output_size = {});

}  // namespace warmfuse

#pragma GCC visibility pop
