"""Arithmetic, comparisons, bounds and conversions."""

import math
from typing import Any

import torch

import warmfuse as wf
from warmfuse.torch_backend.lowering.table import (
    Out,
    aten,
    is_real,
    lowers,
    widened_as,
    with_infinite_slope,
    with_zero_gradient,
)

Operand = wf.Tensor | int | float | bool

_SAME_NAME = """
    maximum minimum neg floor ceil trunc reciprocal sqrt rsqrt
    exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sigmoid erf eq ne lt le gt ge isnan isinf logical_and
    logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not
    asin acos atan atan2 sinh cosh asinh acosh atanh sinc hypot copysign signbit logit xlogy
"""
for _name in _SAME_NAME.split():
    lowers(getattr(aten, _name))(getattr(wf, _name))
for _name in ("erfc", "erfinv", "lgamma", "digamma"):
    lowers(getattr(aten, _name), slow=True)(getattr(wf, _name))
lowers(aten.mul, takes_tensors=True)(wf.mul)
lowers(aten.div.Tensor, aten.div.Scalar, takes_tensors=True)(wf.div)
lowers(aten.lerp, takes_tensors=True)(wf.lerp)
lowers(aten.round.default)(wf.round)
lowers(aten.where.self)(wf.where)
lowers(aten.masked_fill)(wf.masked_fill)
lowers(aten.bitwise_left_shift, aten.__lshift__, slow=True)(wf.bitwise_left_shift)
lowers(aten.bitwise_right_shift, aten.__rshift__, slow=True)(wf.bitwise_right_shift)
lowers(aten.abs)(wf.abs)
lowers(aten.pow, when=lambda base, exponent: torch.result_type(base, exponent) != torch.bool)(wf.pow)


def _scaled(x: Operand, alpha: Any, out: Out) -> Operand:
    if isinstance(alpha, wf.Tensor):
        return widened_as(x, out) * widened_as(alpha, out)
    if alpha == 1:
        return x
    if out.dtype == wf.bool:
        return x if alpha else False
    return wf.mul(widened_as(x, out), alpha) if isinstance(x, wf.Tensor) else x * alpha


@lowers(aten.add, takes_tensors=True)
def _add(a: Operand, b: Operand, alpha: Any, *, out: Out) -> wf.Tensor:
    return wf.add(a, _scaled(b, alpha, out))


@lowers(aten.sub, takes_tensors=True)
def _sub(a: Operand, b: Operand, alpha: Any, *, out: Out) -> wf.Tensor:
    return wf.sub(a, _scaled(b, alpha, out))


@lowers(aten.rsub, takes_tensors=True)
def _rsub(a: Operand, b: Operand, alpha: Any, *, out: Out) -> wf.Tensor:
    return wf.sub(b, _scaled(a, alpha, out))


@lowers(aten.addcmul, when=is_real, takes_tensors=True)
def _addcmul(x: wf.Tensor, a: wf.Tensor, b: wf.Tensor, value: Operand, *, out: Out) -> wf.Tensor:
    return widened_as(x, out) + wf.mul(_scaled(widened_as(a, out), value, out), widened_as(b, out))


@lowers(aten.addcdiv, when=is_real, takes_tensors=True)
def _addcdiv(x: wf.Tensor, a: wf.Tensor, b: wf.Tensor, value: Operand, *, out: Out) -> wf.Tensor:
    return widened_as(x, out) + wf.div(_scaled(widened_as(a, out), value, out), widened_as(b, out))


def _divisor(b: Operand, out: Out) -> Operand:
    """On a GPU, PyTorch lets an integer be divided by 0, and a program may go on to discard that result."""
    if out.dtype.is_floating_point or not isinstance(b, wf.Tensor) or b.device.type == "cpu":
        return b
    return wf.where(b == 0, wf.ones_like(b), b)


@lowers(aten.floor_divide)
def _floor_divide(a: Operand, b: Operand, *, out: Out) -> wf.Tensor:
    return wf.floor_divide(a, _divisor(b, out))


@lowers(aten.remainder)
def _remainder(a: Operand, b: Operand, *, out: Out) -> wf.Tensor:
    return wf.remainder(a, _divisor(b, out))


def _truncated_remainder(a: Operand, b: Operand, out: Out) -> wf.Tensor:
    x, y = widened_as(a, out), widened_as(_divisor(b, out), out)
    if out.dtype == wf.uint8:
        return wf.remainder(x, y)
    # With the signs made equal, the floored remainder is the truncated one.
    return wf.remainder(x, wf.where((x < 0) != (y < 0), -y, y))


@lowers(aten.fmod)
def _fmod(a: Operand, b: Operand, *, out: Out) -> wf.Tensor:
    return wf.fmod(a, b) if out.dtype.is_floating_point else _truncated_remainder(a, b, out)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _div(a: wf.Tensor, b: Operand, rounding_mode: str | None, *, out: Out) -> wf.Tensor:
    if rounding_mode is None:
        return wf.div(a, b)
    if not out.dtype.is_floating_point:
        return _floor_divide(a if rounding_mode == "floor" else a - _truncated_remainder(a, b, out), b, out=out)
    quotient = widened_as(a, out) / widened_as(b, out)
    return with_zero_gradient(
        wf.floor_divide(a, b) if rounding_mode == "floor" else wf.trunc(quotient).detach(), wf.add(a, b)
    )


@lowers(aten.sign, aten.sgn)
def _sign(x: wf.Tensor) -> wf.Tensor:
    return x if x.dtype == wf.bool else with_zero_gradient(wf.sign(x), x)


@lowers(aten.angle)
def _angle(x: wf.Tensor, *, out: Out) -> wf.Tensor:
    x = widened_as(x, out)
    return with_zero_gradient(wf.where(wf.isnan(x), math.nan, (x < 0).to(x.dtype) * math.pi), x)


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


#: Until PyTorch 2.14, a value that lies on a bound of `clamp` gets the whole gradient.
_BOUNDS_PASS_GRADIENTS = torch.__version__ < "2.14"
if not _BOUNDS_PASS_GRADIENTS:  # Their gradients at ties are known to be ours only from then on.
    lowers(aten.fmax)(wf.fmax)
    lowers(aten.fmin)(wf.fmin)


@lowers(aten.clamp, aten.clamp_min)
def _clamp(x: wf.Tensor, low: Operand | None, high: Operand | None = None, *, out: Out) -> wf.Tensor:
    result = wf.clamp(x, low, high)
    if not (_BOUNDS_PASS_GRADIENTS and result.requires_grad):
        return result
    result = result.detach()
    is_number = ~wf.isnan(result)
    x = widened_as(x, out)
    floor = widened_as(-math.inf if low is None else low, out)
    ceiling = widened_as(math.inf if high is None else high, out)
    result = wf.where(is_number & (x < floor) & (high is None or floor < ceiling), floor, result)
    result = wf.where(is_number & ((x > ceiling) | (ceiling < floor)), ceiling, result)
    return wf.where((floor <= x) & (x <= ceiling), x, result)


@lowers(aten.clamp_max)
def _clamp_max(x: wf.Tensor, high: Operand, *, out: Out) -> wf.Tensor:
    return _clamp(x, None, high, out=out)


# PyTorch's decompositions of these choose after dividing by zero or taking its logarithm, which spoils the gradient.


@lowers(aten.special_xlog1py)
def _xlog1py(x: Operand, y: Operand, *, out: Out) -> wf.Tensor:
    x, y = widened_as(x, out), widened_as(y, out)
    vanishes = x == 0
    result = x * wf.log1p(wf.where(vanishes & ((y <= -1) | wf.isinf(y)), 0, y))
    result = with_infinite_slope(result, x, vanishes & (y == math.inf))
    return with_infinite_slope(result, y, vanishes & (y == -1), factor=0)


@lowers(aten.special_entr)
def _entr(x: wf.Tensor, *, out: Out) -> wf.Tensor:
    x = widened_as(x, out)
    nonzero = wf.where(x == 0, 1, x)
    logarithm = wf.log(wf.where(wf.isinf(x), x.detach(), nonzero))
    # Below 0 the logarithm is NaN, and so is the slope.
    return with_infinite_slope(wf.where(x < 0, -math.inf, 0 - nonzero * logarithm), x, x == 0)
