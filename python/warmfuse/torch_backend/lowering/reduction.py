"""Reductions, scans and sorts."""

import math
from collections.abc import Callable
from typing import Any

import warmfuse as wf
from warmfuse.torch_backend.lowering.table import Out, aten, lowers, widened, widened_as

Dims = int | list[int] | None


def _reduces(function: Callable[..., wf.Tensor], *ops: Any) -> None:
    @lowers(*ops)
    def lower(x: wf.Tensor, dims: Dims = None, keepdim: bool = False, *, out: Out) -> wf.Tensor:
        return function(x.to(out.dtype), dims, keepdim)


_reduces(wf.sum, aten.sum)
_reduces(wf.prod, aten.prod)
_reduces(wf.amax, aten.amax)
_reduces(wf.amin, aten.amin)
_reduces(wf.logsumexp, aten.logsumexp)
lowers(aten.max.default, aten.max.dim)(wf.max)
lowers(aten.min.default, aten.min.dim)(wf.min)
lowers(aten.any)(wf.any)
lowers(aten.all)(wf.all)
lowers(aten.argmax)(wf.argmax)
lowers(aten.argmin)(wf.argmin)
lowers(aten.sort.default)(wf.sort)


@lowers(aten.mean)
def _mean(x: wf.Tensor, dims: Dims = None, keepdim: bool = False, *, out: Out) -> wf.Tensor:
    return wf.mean(widened_as(x, out), dims, keepdim)


def _spreads(function: Callable[..., wf.Tensor], op: Any, op_with_mean: Any) -> None:
    @lowers(op)
    def lower(x: wf.Tensor, dims: Dims, correction: float | None, keepdim: bool) -> wf.Tensor:
        return function(x, dims, correction=1 if correction is None else correction, keepdim=keepdim)

    @lowers(op_with_mean)
    def with_mean(x: wf.Tensor, dims: Dims, correction: float | None, keepdim: bool) -> list[wf.Tensor]:
        return [lower(x, dims, correction, keepdim), wf.mean(x, dims, keepdim)]


_spreads(wf.var, aten.var.correction, aten.var_mean.correction)
_spreads(wf.std, aten.std.correction, aten.std_mean.correction)


@lowers(aten.linalg_vector_norm, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def _norm(x: wf.Tensor, p: float | None, dims: Dims, keepdim: bool, *, out: Out) -> wf.Tensor:
    x = x.to(out.dtype)
    if math.prod(x.shape) == 0 and p != 0:
        return wf.sum(x, dims, keepdim)
    return wf.norm(x, 2 if p is None else p, dims, keepdim)


@lowers(aten.cumsum)
def _cumsum(x: wf.Tensor, dim: int, *, out: Out) -> wf.Tensor:
    return wf.cumsum(widened(x.to(out.dtype)), dim)


@lowers(aten.cumprod, slow=True)
def _cumprod(x: wf.Tensor, dim: int, *, out: Out) -> wf.Tensor:
    return wf.cumprod(x.to(out.dtype), dim)


lowers(aten.logcumsumexp)(wf.logcumsumexp)
lowers(aten.cummax, slow=True)(wf.cummax)
lowers(aten.cummin, slow=True)(wf.cummin)


@lowers(aten.sort.stable)
def _stable_sort(x: wf.Tensor, _stable: bool | None, dim: int, descending: bool) -> Any:
    return wf.sort(x, dim, descending)


@lowers(aten.topk)
def _topk(x: wf.Tensor, k: int, dim: int, largest: bool, _sorted: bool, *, out: Out) -> Any:
    return wf.topk(x, k if out.shape else 1, dim, largest)
