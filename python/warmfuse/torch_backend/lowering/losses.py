"""Losses. They stay whole, so that warmfuse finds its blocks in them."""

from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import aten, lowers, lowers_custom, require, widened, with_infinite_slope

_REDUCTIONS = ("none", "mean", "sum")


@lowers(aten.cross_entropy_loss, cast_in_parts=True)
def _cross_entropy(
    logits: wf.Tensor, target: wf.Tensor, weight: wf.Tensor | None, reduction: int, ignore_index: int, smoothing: float
) -> wf.Tensor:
    return F.cross_entropy(
        logits,
        target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=_REDUCTIONS[reduction],
        label_smoothing=smoothing,
    )


@lowers(aten.nll_loss_nd, aten.nll_loss.default, aten.nll_loss2d.default, cast_in_parts=True)
def _nll_loss(
    x: wf.Tensor, target: wf.Tensor, weight: wf.Tensor | None, reduction: int, ignore_index: int
) -> wf.Tensor:
    if x.ndim == 1:
        target = wf.reshape(target, [])
    return F.nll_loss(x, target, weight=weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction])


@lowers(aten.binary_cross_entropy_with_logits)
def _binary_cross_entropy_with_logits(
    logits: wf.Tensor, target: wf.Tensor, weight: wf.Tensor | None, pos_weight: wf.Tensor | None, reduction: int
) -> wf.Tensor:
    return F.binary_cross_entropy_with_logits(
        logits, target, weight=weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
    )


@lowers(aten.binary_cross_entropy)
def _binary_cross_entropy(p: wf.Tensor, target: wf.Tensor, weight: wf.Tensor | None, reduction: int) -> wf.Tensor:
    p, target = widened(p), widened(target)
    require("binary_cross_entropy: all elements of input should be between 0 and 1", (p >= 0) & (p <= 1))
    # PyTorch bounds the logarithms, and near 0 and 1 takes a slope that is not theirs.
    saturated = p * (1 - p) < 1e-12
    fixed = p.detach()
    chance = wf.where(saturated, fixed, p)
    losses = (target - 1) * wf.log1p(-chance).clamp_min(-100) - target * wf.log(chance).clamp_min(-100)
    losses = losses + wf.where(saturated, (p - fixed) * (fixed - target) * 1e12, 0)
    losses = with_infinite_slope(with_infinite_slope(losses, target, p == 0), target, p == 1, factor=-1)
    losses = losses if weight is None else losses * weight
    return (losses, losses.mean(), losses.sum())[reduction]


@lowers(aten.mse_loss)
def _mse_loss(x: wf.Tensor, target: wf.Tensor, reduction: int) -> wf.Tensor:
    return F.mse_loss(x, target, reduction=_REDUCTIONS[reduction])


@lowers(aten.smooth_l1_loss)
def _smooth_l1_loss(x: wf.Tensor, target: wf.Tensor, reduction: int, beta: float) -> wf.Tensor:
    return F.smooth_l1_loss(x, target, reduction=_REDUCTIONS[reduction], beta=beta)


@lowers(aten.huber_loss)
def _huber_loss(x: wf.Tensor, target: wf.Tensor, reduction: int, delta: float) -> wf.Tensor:
    return F.huber_loss(x, target, reduction=_REDUCTIONS[reduction], delta=delta)


@lowers(aten.multi_margin_loss)
def _multi_margin_loss(
    x: wf.Tensor, target: wf.Tensor, p: float, margin: float, weight: wf.Tensor | None, reduction: int
) -> wf.Tensor:
    return F.multi_margin_loss(x, target, int(p), margin, weight, reduction=_REDUCTIONS[reduction])


@lowers(aten.multilabel_margin_loss, slow=True)
def _multilabel_margin_loss(x: wf.Tensor, target: wf.Tensor, reduction: int) -> wf.Tensor:
    return F.multilabel_margin_loss(x, target, reduction=_REDUCTIONS[reduction])


def _is_wide(x: torch.Tensor, *_: Any) -> bool:
    """With 16 bits, the options of these ops choose what is rounded."""
    return x.dtype.itemsize >= 4


@lowers_custom("torch_nn::_linear_cross_entropy_batch_chunked", when=_is_wide, first_only=True)
def _linear_cross_entropy(
    x: wf.Tensor,
    table: wf.Tensor,
    target: wf.Tensor,
    bias: wf.Tensor | None,
    weight: wf.Tensor | None,
    reduction: str,
    ignore_index: int,
    *_: Any,
) -> wf.Tensor:
    ignored = None if target.dtype.is_floating_point else ignore_index
    weight = None if weight is None else weight.detach()
    return F.linear_cross_entropy(
        x, table, target, linear_bias=bias, weight=weight, reduction=reduction, ignore_index=ignored
    )


@lowers_custom("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction", when=_is_wide)
def _linear_cross_entropies(
    x: wf.Tensor, table: wf.Tensor, target: wf.Tensor, bias: Any, weight: Any, ignore_index: int, *_: Any
) -> wf.Tensor:
    return _linear_cross_entropy(x, table, target, bias, weight, "none", ignore_index)
