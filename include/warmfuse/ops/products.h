#pragma once

#include <cstdint>
#include <string_view>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// The kin of `matmul`. Each runs as one, and follows autocast as it does.
namespace warmfuse {

/// Sums products as `equation` says, in Einstein's notation: "bik,bkj->bij" is `bmm`, and "ii" a trace. Without "->",
/// the result has the letters that come once, in the order of ASCII. "..." stands for further dimensions. Those
/// broadcast, as does any size of 1. Of several operands, the two that shrink most are multiplied first.
Tensor einsum(std::string_view equation, const Tensors& operands);
/// Sums the products over `dims_a` of `a` and `dims_b` of `b`. The result has the other dimensions of both.
Tensor tensordot(const Tensor& a, const Tensor& b, const Shape& dims_a, const Shape& dims_b);
/// The same over the last `dims` dimensions of `a` and the first of `b`.
Tensor tensordot(const Tensor& a, const Tensor& b, std::int64_t dims = 2);

Tensor mm(const Tensor& a, const Tensor& b);     ///< [N, K] by [K, M].
Tensor bmm(const Tensor& a, const Tensor& b);    ///< [B, N, K] by [B, K, M].
Tensor mv(const Tensor& a, const Tensor& b);     ///< [N, K] by [K].
Tensor dot(const Tensor& a, const Tensor& b);    ///< [K] by [K].
Tensor outer(const Tensor& a, const Tensor& b);  ///< [N] and [M] give [N, M].
Tensor inner(const Tensor& a, const Tensor& b);  ///< `tensordot` over the last dimension of each.
Tensor kron(const Tensor& a, const Tensor& b);   ///< A block `a[i][j] * b` for each element of `a`.

/// beta * x + alpha * mm(a, b), rounded once. With a `beta` of 0, even a NaN in `x` is ignored.
Tensor addmm(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta = 1, Scalar alpha = 1);
/// The same with `mv`.
Tensor addmv(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta = 1, Scalar alpha = 1);
/// The same with `outer`.
Tensor addr(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta = 1, Scalar alpha = 1);
/// The same with `bmm`.
Tensor baddbmm(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta = 1, Scalar alpha = 1);
/// The same with the sum of `bmm` over the batch.
Tensor addbmm(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta = 1, Scalar alpha = 1);

/// The product of `n` copies of each square matrix. `n` is not negative.
Tensor matrix_power(const Tensor& x, std::int64_t n);
/// The cross product of the vectors of 3 elements along `dim`.
Tensor cross(const Tensor& a, const Tensor& b, std::int64_t dim);

/// When `cdist` finds Euclidean distances by a matmul. That is faster, but loses the digits of points that are close.
enum class DistanceMode : std::uint8_t { MatmulIfLarge, Matmul, Differences };
/// The p-norm of the difference between each row of `a` and each of `b`: [..., P, M] and [..., R, M] give [..., P, R].
Tensor cdist(const Tensor& a, const Tensor& b, double p = 2, DistanceMode mode = DistanceMode::MatmulIfLarge);

}  // namespace warmfuse

#pragma GCC visibility pop
