"""Reading and writing by tensors of indices."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import (
    Out,
    aten,
    carrier,
    decomposes,
    flattened,
    lowers,
    sliced,
    widened,
    with_zero_gradient,
)

Indices = Sequence[wf.Tensor | None]


def _at_least_1d(x: wf.Tensor) -> wf.Tensor:
    return x if x.ndim else wf.reshape(x, [1])


def _along(vector: wf.Tensor, dim: int, x: wf.Tensor) -> wf.Tensor:
    return wf.reshape(vector, [size if each == dim % x.ndim else 1 for each, size in enumerate(x.shape)])


@lowers(aten.gather.default, sparse=True)
@lowers(aten.gather.default, when=lambda x, dim, index, sparse_grad: not sparse_grad)
def _gather(x: wf.Tensor, dim: int, index: wf.Tensor, _sparse_grad: bool, *, out: Out) -> wf.Tensor:
    if 0 in out.shape:  # An empty index may have any rank.
        return wf.reshape(sliced(flattened(x), 0, 0, 0), out.shape)
    return wf.gather(x, dim, index)


@lowers(aten.index_select.default)
def _index_select(x: wf.Tensor, dim: int, index: wf.Tensor, *, out: Out) -> wf.Tensor:
    return wf.reshape(wf.index_select(_at_least_1d(x), dim, index), out.shape)


@lowers(aten.embedding, sparse=True)
@lowers(aten.embedding, when=lambda weight, indices, padding, by_frequency, sparse: not sparse)
def _embedding(weight: wf.Tensor, indices: wf.Tensor, padding_idx: int, by_frequency: bool, _sparse: bool) -> wf.Tensor:
    rows = F.embedding(indices, weight, padding_idx=None if padding_idx < 0 else padding_idx)
    if not (by_frequency and rows.requires_grad):
        return rows
    ids = flattened(indices)
    counts = wf.index_add(wf.zeros([weight.shape[0]], dtype=ids.dtype), 0, ids, wf.ones_like(ids))
    rows, counts = widened(rows), wf.reshape(wf.index_select(counts, 0, ids), [*indices.shape, 1])
    is_finite = wf.isfinite(rows)
    return wf.where(is_finite, rows.detach() + carrier(rows, is_finite) / counts, rows / counts)


def _has_plain_gradient(*args: Any) -> bool:
    by_frequency, _, sparse = args[3:6]
    return not by_frequency and not sparse


@lowers(aten.embedding_bag, when=_has_plain_gradient, first_only=True, slow=True)
def _embedding_bag(
    weight: wf.Tensor,
    indices: wf.Tensor,
    offsets: wf.Tensor,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    factors: wf.Tensor | None,
    has_last_offset: bool,
    padding_idx: int | None = None,
) -> wf.Tensor:
    return F.embedding_bag(
        indices,
        weight,
        offsets,
        mode=("sum", "mean", "max")[mode],
        per_sample_weights=factors,
        include_last_offset=has_last_offset,
        padding_idx=padding_idx,
    )


@lowers(aten.scatter_add.default)
def _scatter_add(x: wf.Tensor, dim: int, index: wf.Tensor, source: wf.Tensor) -> wf.Tensor:
    return wf.scatter_add(x, dim, index, source) if math.prod(index.shape) else x


@lowers(aten.index_add.default)
def _index_add(x: wf.Tensor, dim: int, index: wf.Tensor, source: wf.Tensor, alpha: Any, *, out: Out) -> wf.Tensor:
    if alpha != 1:
        x = widened(x)
        source = (widened(source) * alpha).to(x.dtype)
    return wf.reshape(wf.index_add(_at_least_1d(x), dim, index, _at_least_1d(source)), out.shape)


def _last_writers(shape: Sequence[int], dim: int, index: wf.Tensor) -> wf.Tensor:
    """For each element of `shape`, the last position along `dim` at which `index` names it, or else -1."""
    targets, positions = wf.sort(index, dim)
    count = index.shape[dim]
    following = wf.cat([sliced(targets, dim, 1, count), sliced(targets, dim, count - 1, count) + 1], dim)
    counted = wf.where(targets != following, positions + 1, 0)
    return wf.scatter_add(wf.full(shape, -1, dtype=wf.int64), dim, targets, counted)


def overwrite(x: wf.Tensor, dim: int, index: wf.Tensor, source: wf.Tensor) -> wf.Tensor:
    """`x` with the slices of `source` at the positions of `dim` that the vector `index` lists."""
    if index.shape[0] == 0:
        return with_zero_gradient(x, wf.sum(source))
    writers = _last_writers([x.shape[dim]], 0, index)
    return wf.where(_along(writers >= 0, dim, x), wf.index_select(source, dim, wf.clamp_min(writers, 0)), x)


def _put(x: wf.Tensor, dim: int, index: wf.Tensor, source: wf.Tensor) -> wf.Tensor:
    """As `overwrite`. In PyTorch a slice that a later one overwrites has the gradient of its position all the same."""
    result = overwrite(x, dim, index, source)
    if not source.requires_grad or index.shape[0] < 2:
        return result
    lost = wf.index_select(_last_writers([x.shape[dim]], 0, index), 0, index) != wf.arange(index.shape[0])
    return wf.index_add(result, dim, index, carrier(source, _along(lost, dim, source)))


@lowers(aten.index_copy.default)
def _index_copy(x: wf.Tensor, dim: int, index: wf.Tensor, source: wf.Tensor, *, out: Out) -> wf.Tensor:
    return wf.reshape(_put(_at_least_1d(x), dim, flattened(index), _at_least_1d(source)), out.shape)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: wf.Tensor, dim: int, index: wf.Tensor, value: Any, *, out: Out) -> wf.Tensor:
    """PyTorch's decomposition takes no negative index, where its kernel does."""
    x, index = _at_least_1d(x), flattened(index)
    size = x.shape[dim]
    positions = wf.where(index < 0, index + size, index)
    hits = wf.index_add(wf.zeros([size], dtype=wf.int64), 0, positions, wf.ones_like(index))
    return wf.reshape(wf.masked_fill(x, _along(hits > 0, dim, x), value), out.shape)


@lowers(aten.scatter.src, aten.scatter.value)
def _scatter(x: wf.Tensor, dim: int, index: wf.Tensor, source: Any, *, out: Out) -> wf.Tensor:
    if math.prod(index.shape) == 0:
        return x
    x, index = _at_least_1d(x), _at_least_1d(index)
    if not isinstance(source, wf.Tensor):
        hits = wf.scatter_add(wf.zeros(x.shape, dtype=wf.int64), dim, index, wf.ones(index.shape, dtype=wf.int64))
        return wf.reshape(wf.masked_fill(x, hits > 0, source), out.shape)
    source = _at_least_1d(source)
    writers = _last_writers(x.shape, dim, index)
    # The source covers the index, which may be smaller than `x`.
    missing = [0 if each == dim % x.ndim else x.shape[each] - source.shape[each] for each in reversed(range(x.ndim))]
    padded = F.pad(source, [width for size in missing for width in (0, size)])
    values = wf.gather(padded, dim, wf.clamp_min(writers, 0))
    result = wf.where(writers >= 0, values, x)
    if source.requires_grad:  # As in `_put`.
        lost = wf.gather(writers, dim, index) != _along(wf.arange(index.shape[dim]), dim, index)
        result = wf.scatter_add(result, dim, index, carrier(source[tuple(map(slice, index.shape))], lost))
    return wf.reshape(result, out.shape)


class _Rows:
    """`x[indices]` as a choice among the rows of a matrix, which has the indexed dimensions first."""

    def __init__(self, x: wf.Tensor, indices: Indices) -> None:
        given = {dim: index for dim, index in enumerate(_without_masks(indices)) if index is not None}
        others = [dim for dim in range(x.ndim) if dim not in given]
        self._order = [*given, *others]
        self._permuted = wf.permute(x, self._order)
        rest = [x.shape[dim] for dim in others]
        self.matrix = wf.reshape(self._permuted, [math.prod(x.shape[dim] for dim in given), math.prod(rest)])
        rows: Any = 0
        for dim, index in given.items():
            size = x.shape[dim]
            index = index.to(wf.int64)
            wrapped = flattened(wf.where(index < 0, index + size, index))
            if len(given) > 1:  # One index out of range could still give a row that exists.
                wrapped = wf.index_select(wf.arange(size), 0, wrapped)
            rows = wf.reshape(wrapped, index.shape) + rows * size
        self.rows = flattened(rows)
        self._chosen = [*rows.shape, *rest]
        # If the indexed dimensions are neighbours, the indices' dimensions take their place, and else come first.
        first, rank = min(given), rows.ndim
        before = first if max(given) - first + 1 == len(given) else 0
        self._result_order = [*range(rank, rank + before), *range(rank), *range(rank + before, len(self._chosen))]

    def as_result(self, chosen: wf.Tensor) -> wf.Tensor:
        return wf.permute(wf.reshape(chosen, self._chosen), self._result_order)

    def from_result(self, values: wf.Tensor) -> wf.Tensor:
        shape = [self._chosen[dim] for dim in self._result_order]
        values = wf.broadcast_to(wf.reshape(values, values.shape[max(values.ndim - len(shape), 0) :]), shape)
        return wf.reshape(wf.permute(values, _inverse(self._result_order)), [self.rows.shape[0], self.matrix.shape[1]])

    def as_original(self, matrix: wf.Tensor) -> wf.Tensor:
        return wf.permute(wf.reshape(matrix, self._permuted.shape), _inverse(self._order))


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def _without_masks(indices: Indices) -> list[wf.Tensor | None]:
    found: list[wf.Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (wf.bool, wf.uint8)
        found += wf.unbind(wf.nonzero(index), 1) if index is not None and is_mask else [index]
    return found


def _has_mask(indices: Sequence[torch.Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _has_index(indices: Sequence[torch.Tensor | None]) -> bool:
    return any(index is not None for index in indices)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, when=lambda x, indices: _has_index(indices))
@lowers(aten.index.Tensor, when=lambda x, indices: _has_mask(indices), counts=True)
def _index(x: wf.Tensor, indices: Indices) -> wf.Tensor:
    rows = _Rows(x, indices)
    return rows.as_result(wf.index_select(rows.matrix, 0, rows.rows))


@lowers(
    aten.index_put, aten._unsafe_index_put, when=lambda x, indices, *_: _has_index(indices) and not _has_mask(indices)
)
def _index_put(x: wf.Tensor, indices: Indices, values: wf.Tensor, accumulate: bool) -> wf.Tensor:
    rows = _Rows(x, indices)
    write = wf.index_add if accumulate else _put
    return rows.as_original(write(rows.matrix, 0, rows.rows, rows.from_result(values.to(x.dtype))))


@decomposes(aten.index_put.default)
def _put_by_mask(x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number` needs no count of the mask's elements."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or values.numel() != 1:
        return NotImplemented
    ((dim, mask),) = given
    mask = mask.bool().reshape(*mask.shape, *[1] * (x.dim() - dim - mask.dim()))
    value = values.reshape(()).to(x.dtype)
    return torch.empty_like(x).copy_(torch.where(mask, x + value if accumulate else value, x))


lowers(aten.nonzero, counts=True)(wf.nonzero)
lowers(aten.masked_select, counts=True)(wf.masked_select)
