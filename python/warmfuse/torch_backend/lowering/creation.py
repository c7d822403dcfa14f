"""New tensors."""

from typing import Any

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import Out, aten, lowers


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten._efficientzerotensor, reads=False)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_permuted, reads=False)
def _zeros(*_: Any, out: Out) -> wf.Tensor:
    return wf.zeros(out.shape, dtype=out.dtype)


@lowers(aten.ones, aten.ones_like, aten.new_ones, reads=False)
def _ones(*_: Any, out: Out) -> wf.Tensor:
    return wf.ones(out.shape, dtype=out.dtype)


@lowers(aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor, reads=False)
def _full(*args: Any, out: Out) -> wf.Tensor:
    return wf.full(out.shape, args[-1], dtype=out.dtype)


@lowers(aten.arange)
def _arange(*bounds: Any, out: Out) -> wf.Tensor:
    return wf.arange(*bounds, dtype=out.dtype)


@lowers(aten.linspace.default)
def _linspace(start: float, end: float, steps: int, *, out: Out) -> wf.Tensor:
    return wf.linspace(start, end, steps, dtype=out.dtype)


@lowers(aten.eye)
def _eye(*_: Any, out: Out) -> wf.Tensor:
    return wf.eye(*out.shape, dtype=out.dtype)


lowers(aten.one_hot, when=lambda indices, classes: classes != -1)(F.one_hot)
lowers(aten.tril)(wf.tril)
lowers(aten.triu)(wf.triu)
lowers(aten.tril_indices)(wf.tril_indices)
lowers(aten.triu_indices)(wf.triu_indices)
