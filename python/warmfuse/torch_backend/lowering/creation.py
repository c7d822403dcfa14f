"""New tensors, random ones included."""

from typing import Any

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import Out, aten, lowers, widened, with_zero_gradient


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


@lowers(aten.rand, aten.rand_like, random=True, reads=False)
def _rand(*_: Any, out: Out) -> wf.Tensor:
    return wf.rand(out.shape, dtype=out.dtype)


@lowers(aten.randn, aten.randn_like, random=True, reads=False)
def _randn(*_: Any, out: Out) -> wf.Tensor:
    return wf.randn(out.shape, dtype=out.dtype)


@lowers(aten.randint, random=True)
def _randint(*args: Any, out: Out) -> wf.Tensor:
    low, high = (0, *args[:-1])[-2:]
    return wf.randint(low, high, out.shape)


@lowers(aten.randint_like.default, aten.randint_like.low_dtype, random=True, reads=False)
def _randint_like(_: None, *bounds: int, out: Out) -> wf.Tensor:
    return _randint(*bounds, out.shape, out=out)


@lowers(aten.uniform, random=True)
def _uniform(old: wf.Tensor, low: float, high: float, *, out: Out) -> wf.Tensor:
    return with_zero_gradient(widened(_rand(out=out)) * (high - low) + low, old)


@lowers(aten.normal_functional, random=True)
def _normal(old: wf.Tensor, mean: float, std: float, *, out: Out) -> wf.Tensor:
    return with_zero_gradient(widened(_randn(out=out)) * std + mean, old)


@lowers(aten.bernoulli, random=True)
def _bernoulli(x: wf.Tensor, p: wf.Tensor | float | None = None, *, out: Out) -> wf.Tensor:
    if isinstance(p, int | float):
        p = wf.full([], float(p))
    chances = x if p is None else wf.broadcast_to(p, out.shape)
    drawn = with_zero_gradient(wf.bernoulli(chances.detach()), chances)
    return drawn if p is None else with_zero_gradient(drawn, x)


lowers(aten.randperm, random=True)(wf.randperm)
lowers(aten.multinomial, random=True)(wf.multinomial)
