"""Random ops. Each is drawn in at least float32, keeps to PyTorch's range, and gives its operands a gradient of 0.

PyTorch's decompositions of them do none of these. For a bad argument they raise, and PyTorch then says what is wrong.
"""

import math
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import (
    TORCH_DTYPES,
    Out,
    aten,
    decomposes,
    expect,
    lowers,
    require,
    widened,
    widened_as,
    with_zero_gradient,
)


def _wide(out: Out) -> wf.DType:
    return wf.float64 if out.dtype == wf.float64 else wf.float32


@lowers(aten.rand, aten.rand_like, random=True, reads=False)
def _rand(*_: Any, out: Out) -> wf.Tensor:
    return wf.rand(out.shape, dtype=out.dtype)


@lowers(aten.randn, aten.randn_like, random=True, reads=False)
def _randn(*_: Any, out: Out) -> wf.Tensor:
    return wf.randn(out.shape, dtype=out.dtype)


@lowers(aten.randint, random=True)
def _randint(*args: Any, out: Out) -> wf.Tensor:
    low, high = (0, *args[:-1])[-2:]
    return wf.randint(low, high, out.shape, dtype=out.dtype)


@lowers(aten.randint_like.default, aten.randint_like.low_dtype, random=True, reads=False)
def _randint_like(_: None, *bounds: int, out: Out) -> wf.Tensor:
    return _randint(*bounds, out.shape, out=out)


@lowers(aten.uniform, random=True)
def _uniform(old: wf.Tensor, low: float, high: float, *, out: Out) -> wf.Tensor:
    expect(low <= high and max(-low, high, high - low) <= torch.finfo(TORCH_DTYPES[out.dtype]).max)
    drawn = (wf.rand(out.shape, dtype=_wide(out)) * (high - low) + low).to(out.dtype)
    # Rounding can reach `high`. That draw goes to `low`, which has only half a share of its own.
    return with_zero_gradient(wf.where(drawn < wf.full([], high, dtype=out.dtype), drawn, low), old)


@lowers(aten.normal, random=True)
def _normal(mean: wf.Tensor | float, std: wf.Tensor | float, *_: Any, out: Out) -> wf.Tensor:
    mean, spread = widened_as(mean, out), widened_as(std, out)
    if isinstance(std, wf.Tensor):
        require("normal expects all elements of std >= 0.0", spread >= 0)
    else:
        expect(std >= 0)
    drawn = wf.randn(out.shape, dtype=_wide(out)) * spread.detach() + mean.detach()
    return with_zero_gradient(with_zero_gradient(drawn, mean), spread)


@lowers(aten.normal_functional, random=True)
def _normal_like(old: wf.Tensor, mean: float, std: float, *, out: Out) -> wf.Tensor:
    return with_zero_gradient(_normal(mean, std, out=out), old)


@lowers(aten.log_normal, random=True)
def _log_normal(old: wf.Tensor, mean: float, std: float, *, out: Out) -> wf.Tensor:
    expect(std > 0)
    return with_zero_gradient(wf.exp(_normal(mean, std, out=out)), old)


def _wait(out: Out) -> wf.Tensor:
    """Exponential at the rate 1. It is never 0, whose logarithm `gumbel_softmax` would take."""
    least = 2.0**-53 if out.dtype == wf.float64 else 2.0**-24
    return -wf.log1p(-wf.rand(out.shape, dtype=_wide(out)).clamp_min(least))


@lowers(aten.exponential, random=True)
def _exponential(old: wf.Tensor, rate: float, *, out: Out) -> wf.Tensor:
    expect(rate > 0 and out.dtype.is_floating_point)
    return with_zero_gradient(_wait(out) / rate, old)


@lowers(aten.geometric, random=True)
def _geometric(old: wf.Tensor, p: float, *, out: Out) -> wf.Tensor:
    expect(0 < p < 1)
    return with_zero_gradient(wf.ceil(_wait(Out(wf.float64, out.shape)) / -math.log1p(-p)), old)


@lowers(aten.cauchy, random=True)
def _cauchy(old: wf.Tensor, median: float, sigma: float, *, out: Out) -> wf.Tensor:
    expect(sigma > 0 and out.dtype.is_floating_point)
    return with_zero_gradient(wf.tan((wf.rand(out.shape, dtype=_wide(out)) - 0.5) * math.pi) * sigma + median, old)


@lowers(aten.bernoulli, random=True)
def _bernoulli(x: wf.Tensor, p: wf.Tensor | float | None = None, *, out: Out) -> wf.Tensor:
    if isinstance(p, int | float):
        p = wf.full([], float(p))
    chances = x if p is None else wf.broadcast_to(p, out.shape)
    drawn = with_zero_gradient(wf.bernoulli(chances.detach()), chances)
    return drawn if p is None else with_zero_gradient(drawn, x)


@lowers(aten.native_dropout, when=lambda x, p, training: x.is_floating_point(), random=True)
def _native_dropout(x: wf.Tensor, p: float, training: bool | None, *, out: Out) -> list[wf.Tensor]:
    p = 0 if training is False else p
    expect(0 <= p <= 1)
    kept = wf.rand(out.shape) >= p
    return [widened(x) * kept * (0 if p == 1 else 1 / (1 - p)), kept]


lowers(aten.rrelu, when=lambda x, lower, upper, training: training, random=True)(F.rrelu)


@decomposes(aten.rrelu_with_noise.default)
def _rrelu_in_evaluation(x: torch.Tensor, _noise: Any, lower: float = 1 / 8, upper: float = 1 / 3, *rest: Any) -> Any:
    return NotImplemented if any(rest) else aten.leaky_relu(x, (lower + upper) / 2)


@decomposes(aten.rrelu_.default)
def _rrelu_in_place(x: torch.Tensor, *args: Any) -> torch.Tensor:
    return x.copy_(aten.rrelu(x, *args))


@lowers(aten.randperm, random=True)
def _randperm(count: int, *, out: Out) -> wf.Tensor:
    return wf.randperm(count, dtype=out.dtype)


@lowers(aten.multinomial, random=True)
def _multinomial(weights: wf.Tensor, count: int, replacement: bool) -> wf.Tensor:
    if replacement or count < 2:
        return wf.multinomial(weights, count, replacement)
    # Once the positive weights have run out, PyTorch goes on to those of 0, where warmfuse's own op refuses.
    weights = weights.detach().to(wf.float64)
    require("multinomial: a weight is negative, infinite or NaN", (weights >= 0) & wf.isfinite(weights))
    require("multinomial: a row has no positive weight", wf.any(weights > 0, -1))
    return wf.topk(wf.log(weights) - wf.log(_wait(Out(wf.float64, list(weights.shape)))), count)[1]
