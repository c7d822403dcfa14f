"""Ops that go by the order of values, or count them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

import warmfuse as wf
from warmfuse._core import ops
from warmfuse.torch_backend.lowering.table import aten, lowers

lowers(aten.median, slow=True)(wf.median)
lowers(aten.nanmedian, slow=True)(wf.nanmedian)
lowers(aten.kthvalue, slow=True)(wf.kthvalue)
lowers(aten.mode, slow=True)(wf.mode)
lowers(aten.bincount, counts=True, slow=True)(wf.bincount)
# With 16 bits, PyTorch rounds at each step.
lowers(aten.histc.default, when=lambda x, *_: x.dtype.itemsize >= 4)(wf.histc)


@lowers(aten.searchsorted)
def _searchsorted(ordered: wf.Tensor, x: Any, _int32: bool, right: bool, side: str | None, sorter: Any) -> wf.Tensor:
    return wf.searchsorted(ordered, x, right=right, side=side, sorter=sorter)


@lowers(aten.bucketize)
def _bucketize(x: Any, boundaries: wf.Tensor, _int32: bool, right: bool) -> wf.Tensor:
    return wf.bucketize(x, boundaries, right=right)


@lowers(aten.isin)
def _isin(elements: Any, others: Any, _assume_unique: bool, invert: bool) -> wf.Tensor:
    return wf.isin(elements, others, invert=invert)


def _asked_for(results: list[wf.Tensor], has_inverse: bool, has_counts: bool) -> list[wf.Tensor]:
    """The others are empty."""
    values, inverse, counts = results
    nothing = wf.zeros([0], dtype=wf.int64)
    return [values, inverse if has_inverse else nothing, counts if has_counts else nothing]


def _slices_outermost(op: OpOverload, position: int) -> Callable[..., Any]:
    """So PyTorch's kernels lay them out, unlike its rule for fake tensors. The dimension is the argument there."""

    def fake(*args: Any) -> tuple[torch.Tensor, ...]:
        values, *rest = op(*args)
        dim = args[position] if position < len(args) else None
        if dim is not None:
            values = values.new_empty(values.movedim(dim, 0).shape).movedim(0, dim)
        return values, *rest

    return fake


@lowers(aten._unique2, counts=True, slow=True)
def _unique(x: wf.Tensor, _sorted: bool, *wanted: bool) -> list[wf.Tensor]:
    return _asked_for(ops._unique(x, None), *wanted)


@lowers(aten.unique_dim, fake=_slices_outermost(aten.unique_dim.default, 1), counts=True, slow=True)
def _unique_along(x: wf.Tensor, dim: int, *_: bool) -> list[wf.Tensor]:
    return ops._unique(x, dim)


@lowers(
    aten.unique_consecutive,
    when=lambda x, has_inverse, has_counts, dim: dim is None or dim >= 0,  # Else a fake result has the wrong shape.
    fake=_slices_outermost(aten.unique_consecutive.default, 3),
    counts=True,
    slow=True,
)
def _unique_consecutive(x: wf.Tensor, has_inverse: bool, has_counts: bool, dim: int | None) -> list[wf.Tensor]:
    results = ops._unique_consecutive(x, dim)
    return _asked_for(results, has_inverse, has_counts) if dim is None else results
