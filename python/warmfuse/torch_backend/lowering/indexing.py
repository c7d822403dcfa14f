"""Reading and writing by tensors of indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import (
    Op,
    Out,
    aten,
    carrier,
    expect,
    flattened,
    lowers,
    require,
    widened,
)

Indices = Sequence[wf.Tensor | None]


@lowers(aten.gather.default, sparse=True)
@lowers(aten.gather.default, when=lambda x, dim, index, sparse_grad: not sparse_grad)
def _gather(x: wf.Tensor, dim: int, index: wf.Tensor, _sparse_grad: bool) -> wf.Tensor:
    return wf.gather(x, dim, index)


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


lowers(aten.index_select.default)(wf.index_select)
lowers(aten.scatter_add.default)(wf.scatter_add)
lowers(aten.scatter.src, aten.scatter.value)(wf.scatter)
lowers(aten.index_copy.default)(wf.index_copy)
lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)(wf.index_fill)
lowers(aten.masked_scatter)(wf.masked_scatter)
lowers(aten.take)(wf.take)


@lowers(aten.index_add.default)
def _index_add(x: wf.Tensor, dim: int, index: wf.Tensor, source: wf.Tensor, alpha: Any) -> wf.Tensor:
    return wf.index_add(x, dim, index, source, alpha=alpha)


@lowers(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with(x: wf.Tensor, dim: int, index: wf.Tensor, source: Any, reduce: str) -> wf.Tensor:
    return wf.scatter(x, dim, index, source, reduce=reduce)


def _reduces_into(op: Op, function: Callable[..., wf.Tensor]) -> None:
    @lowers(op, slow=True)
    @lowers(op, when=lambda x, dim, index, source, reduce, include_self: reduce in ("sum", "mean"))
    def lower(x: wf.Tensor, dim: int, index: wf.Tensor, source: wf.Tensor, reduce: str, own: bool) -> wf.Tensor:
        return function(x, dim, index, source, reduce, include_self=own)


_reduces_into(aten.scatter_reduce.two, wf.scatter_reduce)
_reduces_into(aten.index_reduce.default, wf.index_reduce)


@lowers(aten.put)
def _put(x: wf.Tensor, index: wf.Tensor, source: wf.Tensor, accumulate: bool) -> wf.Tensor:
    return wf.reshape(wf.index_put(flattened(x), [flattened(index)], flattened(source), accumulate), x.shape)


def _kinds(indices: Sequence[torch.Tensor | None]) -> list[str]:
    masks = (torch.bool, torch.uint8)
    return ["mask" if index.dtype in masks else "positions" for index in indices if index is not None]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, when=lambda x, indices: _kinds(indices))
@lowers(aten.index.Tensor, when=lambda x, indices: "mask" in _kinds(indices), counts=True)
def _index(x: wf.Tensor, indices: Indices) -> wf.Tensor:
    return x._index(list(indices))


@lowers(aten.index_put, aten._unsafe_index_put, when=lambda x, indices, *_: set(_kinds(indices)) == {"positions"})
def _index_put(x: wf.Tensor, indices: Indices, values: wf.Tensor, accumulate: bool) -> wf.Tensor:
    return wf.index_put(x, list(indices), values.to(x.dtype), accumulate)


@lowers(aten.index_put.default, when=lambda x, indices, *_: _kinds(indices) == ["mask"])
def _put_by_mask(x: wf.Tensor, indices: Indices, values: wf.Tensor, accumulate: bool) -> wf.Tensor:
    """`x[mask] = values` reads no count of the mask's elements, as the values tell it."""
    ((dim, mask),) = ((dim, index != 0) for dim, index in enumerate(indices) if index is not None)
    end = dim + mask.ndim
    expect(x.shape[dim:end] == mask.shape)
    rank = x.ndim - mask.ndim + 1
    values = wf.reshape(values.to(x.dtype), [*[1] * rank, *values.shape][-rank:])
    count, spread = values.shape[dim], [1] * mask.ndim
    if count != 1:
        flags = flattened(mask)
        require("index_put: the values are not as many as the elements that the mask chooses", wf.sum(flags) == count)
        values = F.pad(values, [0, 0] * (rank - 1 - dim) + [1, 0])  # Ranks count from 1.
        values, spread = wf.index_select(values, dim, wf.clamp_max(wf.cumsum(flags, 0), count)), list(mask.shape)
    values = wf.broadcast_to(wf.reshape(values, [*values.shape[:dim], *spread, *values.shape[dim + 1 :]]), x.shape)
    return wf.where(wf.reshape(mask, [*mask.shape, *[1] * (x.ndim - end)]), x + values if accumulate else values, x)


lowers(aten.nonzero, counts=True)(wf.nonzero)
lowers(aten.masked_select, counts=True)(wf.masked_select)


@lowers(aten.nonzero_static)
def _nonzero_static(x: wf.Tensor, size: int, fill: int, *, out: Out) -> wf.Tensor:
    total = math.prod(x.shape)
    if total == 0 or x.ndim == 0:
        return wf.full(out.shape, fill, dtype=wf.int64)
    places = wf.searchsorted(wf.cumsum(flattened(x != 0), 0), wf.arange(1, size + 1))
    columns = [places // math.prod(x.shape[dim + 1 :]) % x.shape[dim] for dim in range(x.ndim)]
    return wf.where(wf.unsqueeze(places < total, 1), wf.stack(columns, 1), fill)


@lowers(aten.repeat_interleave.Tensor, counts=True, slow=True)
@lowers(aten.repeat_interleave.Tensor, when=lambda repeats, size: size is not None)
def _positions_by_counts(repeats: wf.Tensor, size: int | None) -> wf.Tensor:
    return wf.repeat_interleave(repeats, output_size=size)


@lowers(aten.repeat_interleave.self_Tensor, counts=True, slow=True)
@lowers(aten.repeat_interleave.self_Tensor, when=lambda x, repeats, dim, size: size is not None)
def _repeat_interleave(x: wf.Tensor, repeats: wf.Tensor, dim: int | None, size: int | None) -> wf.Tensor:
    return wf.repeat_interleave(x, repeats, dim, output_size=size)
