"""Activations. The decompositions of those that are written out here have other gradients at kinks or at infinity."""

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import aten, lowers, widened

lowers(aten.relu)(F.relu)
lowers(aten.leaky_relu)(F.leaky_relu)
lowers(aten.silu)(F.silu)
lowers(aten.softplus)(F.softplus)
lowers(aten.log_sigmoid)(F.logsigmoid)
lowers(aten.gelu)(F.gelu)
lowers(aten.hardtanh, when=lambda x, low, high: x.is_floating_point() and low <= high)(F.hardtanh)
lowers(aten.softshrink, when=lambda x, bound: bound >= 0)(F.softshrink)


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


@lowers(aten.hardsigmoid)
def _hardsigmoid(x: wf.Tensor) -> wf.Tensor:
    return (wf.clamp(widened(x), -3, 3) + 3) / 6


@lowers(aten.hardswish)
def _hardswish(x: wf.Tensor) -> wf.Tensor:
    x = widened(x)
    curved = wf.where(x < 3, x, 0)
    return wf.where(x < 3, curved * (wf.clamp_min(curved, -3) + 3) / 6, x)


@lowers(aten._prelu_kernel)
def _prelu(x: wf.Tensor, slope: wf.Tensor) -> wf.Tensor:
    x = widened(x)
    positive = x > 0
    return wf.where(positive, x, wf.where(positive, 0, x) * widened(slope))
