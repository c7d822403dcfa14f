#pragma once

#include <cstdint>
#include <vector>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Ways to lay tensors out that are made of those in layout.h.
namespace warmfuse {

// Views.

/// Moves the dimensions `source` to `destination`. The others keep their order.
Tensor movedim(const Tensor& x, const Dims& source, const Dims& destination);
/// The elements [i, i + offset] of two dimensions, as a new last one.
Tensor diagonal(const Tensor& x, std::int64_t offset = 0, std::int64_t dim1 = 0, std::int64_t dim2 = 1);
/// Exactly `sections` parts, whose sizes differ by at most 1.
Tensors tensor_split(const Tensor& x, std::int64_t sections, std::int64_t dim = 0);
/// The parts before, between and after `indices`.
Tensors tensor_split(const Tensor& x, const std::vector<std::int64_t>& indices, std::int64_t dim = 0);
/// All, expanded to one shape.
Tensors broadcast_tensors(const Tensors& tensors);
/// For vectors of sizes A, B ..., each along its own dimension of [A, B ...]. With `xy`, the first two change places.
Tensors meshgrid(const Tensors& vectors, bool xy = false);
Tensor atleast_1d(const Tensor& x);  ///< Makes [1] of a 0-d tensor.
Tensor atleast_2d(const Tensor& x);  ///< Makes [1, N] of [N].
Tensor atleast_3d(const Tensor& x);  ///< Makes [1, N, 1] of [N], and [M, N, 1] of [M, N].

// New tensors.

Tensor hstack(const Tensors& tensors);        ///< `cat` along dimension 1, or of vectors.
Tensor vstack(const Tensors& tensors);        ///< `cat` along dimension 0, with vectors as rows.
Tensor dstack(const Tensors& tensors);        ///< `cat` along dimension 2, after `atleast_3d`.
Tensor column_stack(const Tensors& tensors);  ///< `cat` along dimension 1, with vectors as columns.
/// `repeat`, in which leading counts that are left out are 1.
Tensor tile(const Tensor& x, const Shape& repeats);
/// Turns by `k` right angles, from the first of two `dims` towards the second.
Tensor rot90(const Tensor& x, std::int64_t k = 1, const Shape& dims = {0, 1});
/// Square matrices of zeros with the last dimension of `x` on a diagonal. The reverse of `diagonal`.
Tensor diag_embed(const Tensor& x, std::int64_t offset = 0, std::int64_t dim1 = -2, std::int64_t dim2 = -1);
/// `diag_embed` of a vector, or a copy of a matrix's `diagonal`.
Tensor diag(const Tensor& x, std::int64_t offset = 0);
/// A matrix of zeros with the given ones along its diagonal.
Tensor block_diag(const Tensors& matrices);
/// A row for each choice of one element from each vector.
Tensor cartesian_prod(const Tensors& vectors);
/// The sums that undo the broadcast of `shape` to the shape of `x`.
Tensor sum_to_size(const Tensor& x, const Shape& shape);

}  // namespace warmfuse

#pragma GCC visibility pop
