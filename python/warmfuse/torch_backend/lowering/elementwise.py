"""Arithmetic, comparisons, conversions and activations."""

import math
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import Out, aten, lowers, widened, with_zero_gradient

Operand = wf.Tensor | int | float | bool

_SAME_NAME = """
    mul floor_divide remainder maximum minimum clamp clamp_min clamp_max lerp neg floor ceil trunc reciprocal sqrt rsqrt
    exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sigmoid erf eq ne lt le gt ge isnan isinf logical_and
    logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not
"""
for _name in _SAME_NAME.split():
    lowers(getattr(aten, _name))(getattr(wf, _name))
lowers(aten.relu)(F.relu)
lowers(aten.leaky_relu)(F.leaky_relu)
lowers(aten.silu)(F.silu)
lowers(aten.softplus)(F.softplus)
lowers(aten.div.Tensor, aten.div.Scalar)(wf.div)
lowers(aten.round.default)(wf.round)
lowers(aten.log_sigmoid)(F.logsigmoid)
lowers(aten.where.self)(wf.where)
lowers(aten.masked_fill)(wf.masked_fill)
lowers(aten.abs)(wf.abs)
lowers(aten.pow, when=lambda base, exponent: torch.result_type(base, exponent) != torch.bool)(wf.pow)


def _scaled(x: Operand, alpha: Any, out: Out) -> Operand:
    if alpha == 1:
        return x
    if out.dtype == wf.bool:
        return x if alpha else False
    return wf.mul(widened(x.to(out.dtype)), alpha) if isinstance(x, wf.Tensor) else x * alpha


@lowers(aten.add)
def _add(a: Operand, b: Operand, alpha: Any, *, out: Out) -> wf.Tensor:
    return wf.add(a, _scaled(b, alpha, out))


@lowers(aten.sub)
def _sub(a: Operand, b: Operand, alpha: Any, *, out: Out) -> wf.Tensor:
    return wf.sub(a, _scaled(b, alpha, out))


@lowers(aten.rsub)
def _rsub(a: Operand, b: Operand, alpha: Any, *, out: Out) -> wf.Tensor:
    return wf.sub(b, _scaled(a, alpha, out))


def _widened_as(x: Operand, out: Out) -> wf.Tensor:
    return widened(x.to(out.dtype) if isinstance(x, wf.Tensor) else wf.full([], x, dtype=out.dtype))


def _truncated_remainder(a: Operand, b: Operand, out: Out) -> wf.Tensor:
    x, y = _widened_as(a, out), _widened_as(b, out)
    if out.dtype == wf.uint8:
        return wf.remainder(x, y)
    # With the signs made equal, the floored remainder is the truncated one.
    return wf.remainder(x, wf.where((x < 0) != (y < 0), -y, y))


@lowers(aten.fmod)
def _fmod(a: Operand, b: Operand, *, out: Out) -> wf.Tensor:
    return _truncated_remainder(a, b, out)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _div(a: wf.Tensor, b: Operand, rounding_mode: str | None, *, out: Out) -> wf.Tensor:
    if rounding_mode is None:
        return wf.div(a, b)
    if not out.dtype.is_floating_point:
        return wf.floor_divide(a if rounding_mode == "floor" else a - _truncated_remainder(a, b, out), b)
    quotient = wf.div(a, b)
    return with_zero_gradient(
        wf.floor_divide(a, b) if rounding_mode == "floor" else wf.trunc(quotient).detach(), wf.add(a, b)
    )


@lowers(aten.sign, aten.sgn)
def _sign(x: wf.Tensor) -> wf.Tensor:
    return x if x.dtype == wf.bool else with_zero_gradient(wf.sign(x), x)


@lowers(aten.clone, aten._to_copy, aten.alias, aten.lift_fresh_copy)
def _same(x: wf.Tensor) -> wf.Tensor:
    return x


@lowers(aten.detach)
def _detach(x: wf.Tensor) -> wf.Tensor:
    return x.detach()


@lowers(aten.copy.default, aten.fill)
def _overwrite(old: wf.Tensor, new: Operand, *, out: Out) -> wf.Tensor:
    if not isinstance(new, wf.Tensor):
        return with_zero_gradient(wf.full(out.shape, new, dtype=out.dtype), old)
    return with_zero_gradient(wf.broadcast_to(new.to(out.dtype), out.shape), old)


@lowers(aten.zero)
def _zero(old: wf.Tensor, *, out: Out) -> wf.Tensor:
    return _overwrite(old, 0, out=out)


@lowers(aten.gelu)
def _gelu(x: wf.Tensor, approximate: str) -> wf.Tensor:
    return F.gelu(x, approximate=approximate)


@lowers(aten.elu)
def _elu(x: wf.Tensor, alpha: float, scale: float, input_scale: float) -> wf.Tensor:
    if scale == input_scale == 1:
        return F.elu(x, alpha)
    x = widened(x)
    negative = x <= 0
    return wf.where(negative, wf.expm1(wf.where(negative, x, 0) * input_scale) * alpha, x) * scale


@lowers(aten.celu)
def _celu(x: wf.Tensor, alpha: float) -> wf.Tensor:
    return _elu(x, alpha, 1, 1 / alpha)


# PyTorch's decompositions of these choose after dividing by zero or taking its logarithm, which spoils the gradient.


@lowers(aten.sinc)
def _sinc(x: wf.Tensor, *, out: Out) -> wf.Tensor:
    angle = wf.where(x == 0, 1, widened(x.to(out.dtype))) * math.pi
    return wf.where(x == 0, 1, wf.sin(angle) / angle)


@lowers(aten.xlogy.Tensor)
def _xlogy(x: Operand, y: Operand, *, out: Out) -> wf.Tensor:
    x, y = _widened_as(x, out), _widened_as(y, out)
    return x * wf.log(wf.where((x == 0) & ((y <= 0) | wf.isinf(y)), 1, y))


@lowers(aten.special_xlog1py.default)
def _xlog1py(x: Operand, y: Operand, *, out: Out) -> wf.Tensor:
    x, y = _widened_as(x, out), _widened_as(y, out)
    return x * wf.log1p(wf.where((x == 0) & ((y <= -1) | wf.isinf(y)), 0, y))
