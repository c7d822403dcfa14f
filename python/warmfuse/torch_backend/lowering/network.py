"""Matmuls, attention and norms. They stay whole, so that warmfuse finds its blocks in them."""

import math
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import (
    Out,
    aten,
    is_under_autocast,
    lowers,
    lowers_custom,
    widened,
    widened_as,
    with_zero_gradient,
)

_DISTANCE_MODES = "use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"

lowers(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)(wf.matmul)


def _is_plain_layer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return weight.dim() == 2 and (bias is None or (bias.dim() == 1 and bias.dtype == weight.dtype))


lowers(aten.linear, when=_is_plain_layer)(F.linear)
lowers(aten.bilinear, when=lambda x, *_: x.is_floating_point() and not is_under_autocast(x))(F.bilinear)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def _addmm(term: wf.Tensor, a: wf.Tensor, b: wf.Tensor, beta: Any, alpha: Any, *, out: Out) -> wf.Tensor:
    if beta == alpha == 1 and b.ndim == 2 and term.ndim == 1:
        return F.linear(a, wf.t(b), term)
    if alpha == 0:  # Then not even a NaN in the product counts.
        return (wf.addmv, wf.addmm, wf.baddbmm)[b.ndim - 1](term, a, b, beta=beta, alpha=0)
    product = wf.matmul(widened(a), widened(b))
    if not out.dtype.is_floating_point:
        alpha, beta = int(alpha), int(beta)
    if alpha != 1:
        product = product * alpha
    if beta == 0:  # Then not even a NaN in the term counts.
        return with_zero_gradient(product, term)
    return product + (term if beta == 1 else widened(term) * beta)


@lowers(aten.addbmm)
def _addbmm(term: wf.Tensor, a: wf.Tensor, b: wf.Tensor, beta: Any, alpha: Any) -> wf.Tensor:
    return wf.addbmm(term, a, b, beta=beta, alpha=alpha)


@lowers(aten._cdist_forward)
def _cdist(a: wf.Tensor, b: wf.Tensor, p: float, mode: int | None) -> wf.Tensor:
    return wf.cdist(a, b, p, _DISTANCE_MODES[mode or 0])


@lowers(aten._euclidean_dist)
def _euclidean_dist(a: wf.Tensor, b: wf.Tensor) -> wf.Tensor:
    return _cdist(a, b, 2, 1)


@lowers(aten._pdist_forward, slow=True)
def _pdist(x: wf.Tensor, p: float) -> wf.Tensor:
    count = x.shape[0]
    first, second = wf.unbind(wf.triu_indices(count, count, 1), 0)
    return wf.take(_cdist(x, x, p, 2), first * count + second)


@lowers(aten._grouped_mm, when=lambda a, b, offs, bias, out_dtype: bias is None)
def _grouped_mm(a: wf.Tensor, b: wf.Tensor, offs: wf.Tensor | None, *_: Any, out: Out) -> wf.Tensor:
    return F.grouped_mm(a, b, offs=offs, out_dtype=out.dtype)


# PyTorch cannot trace its own op in float32, so transformers calls this one in its place.
lowers_custom("transformers::grouped_mm_fallback")(_grouped_mm)


def _attention(
    query: wf.Tensor,
    key: wf.Tensor,
    value: wf.Tensor,
    mask: wf.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> wf.Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


lowers(aten.scaled_dot_product_attention, when=lambda q, k, v, mask, dropout_p, *_: dropout_p == 0)(_attention)
lowers(aten.scaled_dot_product_attention, random=True)(_attention)


# Otherwise it returns its input itself, as its decomposition says.
@lowers(aten.dropout, when=lambda x, p, training: training and p != 0 and x.numel() != 0, random=True)
def _dropout(x: wf.Tensor, p: float, _training: bool) -> wf.Tensor:
    return F.dropout(x, p)


@lowers(aten._softmax)
def _softmax(x: wf.Tensor, dim: int, _half_to_float: bool, *, out: Out) -> wf.Tensor:
    return wf.softmax(x.to(out.dtype), dim)


@lowers(aten._safe_softmax)
def _safe_softmax(x: wf.Tensor, dim: int, *, out: Out) -> wf.Tensor:
    empty = wf.all(x == -math.inf, dim, True)
    return wf.where(empty, 0, wf.softmax(wf.where(empty, 0, x.to(out.dtype)), dim))


@lowers(aten._log_softmax)
def _log_softmax(x: wf.Tensor, dim: int, _half_to_float: bool, *, out: Out) -> wf.Tensor:
    return wf.log_softmax(x.to(out.dtype), dim)


@lowers(aten.layer_norm, when=lambda x, shape, weight, bias, eps, _: eps >= 0)
def _layer_norm(
    x: wf.Tensor, shape: list[int], weight: wf.Tensor | None, bias: wf.Tensor | None, eps: float, _cudnn: bool
) -> wf.Tensor:
    return F.layer_norm(x, shape, weight, bias, eps)


def _is_plain_rms_norm(x: torch.Tensor, _shape: list[int], weight: torch.Tensor | None, eps: float | None) -> bool:
    return (weight is None or weight.dtype == x.dtype) and (eps is None or eps >= 0)


lowers(aten.rms_norm, when=_is_plain_rms_norm)(F.rms_norm)


@lowers(aten._weight_norm_interface)
def _weight_norm(direction: wf.Tensor, length: wf.Tensor, dim: int) -> list[wf.Tensor]:
    direction = widened(direction)
    others = [each for each in range(direction.ndim) if each != dim]
    norm = wf.norm(direction, 2, others, True) if others else wf.abs(direction)
    return [direction * (widened(length) / norm), wf.reshape(norm.detach(), length.shape)]


@lowers(aten.cosine_similarity)
def _cosine_similarity(a: wf.Tensor, b: wf.Tensor, dim: int, eps: float, *, out: Out) -> wf.Tensor:
    def unit(x: wf.Tensor) -> wf.Tensor:
        norm = wf.norm(x, 2, dim, True)
        return x / wf.where(norm < eps, norm - norm.detach() + eps, norm)  # The bound does not stop the gradient.

    shape = torch.broadcast_shapes(a.shape, b.shape)
    a, b = (widened_as(each, out).expand(shape) for each in (a, b))
    return wf.sum(unit(a) * unit(b), dim)
