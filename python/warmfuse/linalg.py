"""Norms and products. warmfuse has no factorisations, and their names say so."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ._absent import refusing
from ._core import DType, Error, Tensor
from ._core.ops import matmul, matrix_power

__all__ = ["cross", "diagonal", "matmul", "matrix_norm", "matrix_power", "multi_dot", "norm", "vecdot", "vector_norm"]

Dims = int | Sequence[int] | None


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return x.norm(ord, dim, keepdim, dtype=dtype)


def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`ord` is "fro", or plus or minus 1 or infinity."""
    if A.ndim < 2 or len(dim) != 2:
        raise Error(f"matrix_norm: {list(dim)} must name two dimensions of {list(A.shape)}")
    if ord == "fro":
        return A.norm(2, dim, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise Error(f'matrix_norm: ord is {ord!r}; warmfuse has no factorisations, which 2, -2 and "nuc" need')
    sums = A.norm(1, dim[0 if abs(ord) == 1 else 1], True, dtype=dtype)
    if sums.numel() == 0 and ord > 0:
        return sums.sum(dim, keepdim)
    return sums.amax(dim, keepdim) if ord > 0 else sums.amin(dim, keepdim)


def norm(
    A: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """With an `ord`, `matrix_norm` over two dimensions and `vector_norm` over one."""
    dims = range(A.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if ord is not None and (len(dims) != 1 or isinstance(ord, str)):
        return matrix_norm(A, ord, list(dims), keepdim, dtype=dtype)
    return A.norm(ord, dim, keepdim, dtype=dtype)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return input.cross(other, dim)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return A.diagonal(offset, dim1, dim2)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return (x * y).sum(dim)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """A product of matrices, in the order that takes the fewest multiplications. The two ends may be vectors."""
    last = len(tensors) - 1
    if last < 1 or any(x.ndim != 2 and (x.ndim != 1 or 0 < i < last) for i, x in enumerate(tensors)):
        raise Error(f"multi_dot: needs two or more matrices, got {[list(x.shape) for x in tensors]}")
    sides = [math.prod(tensors[0].shape[:-1]), *(x.size(0) for x in tensors[1:]), math.prod(tensors[-1].shape[1:])]
    # For the factors from i up to j: the least cost of their product, and where to cut them for it.
    best = {(i, i + 1): (0, i) for i in range(len(tensors))}
    for j in range(2, len(sides)):
        for i in reversed(range(j - 1)):
            cuts = range(i + 1, j)
            best[i, j] = min((best[i, k][0] + best[k, j][0] + sides[i] * sides[k] * sides[j], k) for k in cuts)

    def product(i: int, j: int) -> Tensor:
        cut = best[i, j][1]
        return tensors[i] if j == i + 1 else matmul(product(i, cut), product(cut, j))

    return product(0, len(tensors))


if not TYPE_CHECKING:
    __getattr__ = refusing(__name__)
