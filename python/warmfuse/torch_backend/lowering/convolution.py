"""Convolutions, and the norms that go with them. A network of these stays channels-last throughout."""

from typing import Any

import torch

import warmfuse as wf
from warmfuse._core import torch_bridge as native
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import aten, decomposes, lowers, widened

_CONVOLUTIONS = F.conv1d, F.conv2d, F.conv3d
_TRANSPOSED = F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d


def _is_plain(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *_: Any) -> bool:
    same = x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
    has_elements = x.numel() != 0 and weight.numel() != 0
    return x.device.type == "cpu" and same and x.is_floating_point() and x.dim() == weight.dim() <= 5 and has_elements


def _is_tuned(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> bool:
    """oneDNN is faster in many narrow groups of an odd size, and in 16 bits if the processor has those."""
    if x.dtype.itemsize == 2:
        return _is_plain(x, weight, *rest) and not _has_onednn(x.dtype)
    groups = rest[-1]
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    is_narrow = groups >= 8 and min(inputs, outputs) < 16
    return _is_plain(x, weight, *rest) and (not is_narrow or native.runs_in_lanes(int(inputs), int(outputs)))


def _has_onednn(dtype: torch.dtype) -> bool:
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    with torch._C._DisableTorchDispatch():
        return torch._C._has_mkldnn and bool(getattr(torch.ops.mkldnn, name)())


@lowers(aten.convolution, when=_is_plain, slow=True)
@lowers(aten.convolution, when=_is_tuned)
def _convolution(
    x: wf.Tensor,
    weight: wf.Tensor,
    bias: wf.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> wf.Tensor:
    if transposed:
        return _TRANSPOSED[x.ndim - 3](x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _CONVOLUTIONS[x.ndim - 3](x, weight, bias, stride, padding, dilation, groups)


def _is_plain_norm(
    x: torch.Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _momentum: float,
    eps: float,
    *_: Any,
) -> bool:
    dtypes = {each.dtype for each in (weight, bias, mean, variance) if each is not None}
    fits = len(dtypes) <= 1 and dtypes <= {x.dtype, torch.promote_types(x.dtype, torch.float32)}
    has_statistics = x.dim() >= 2 and (x.numel() > x.shape[1] if training else mean is not None)
    return fits and has_statistics and (mean is None) == (variance is None) and x.numel() != 0 and eps >= 0


def _updates_nothing(
    x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> bool:
    return (mean is None or not training) and _is_plain_norm(x, weight, bias, mean, variance, training, *rest)


@lowers(aten.batch_norm, when=_updates_nothing)
def _batch_norm(
    x: wf.Tensor,
    weight: wf.Tensor | None,
    bias: wf.Tensor | None,
    mean: wf.Tensor | None,
    variance: wf.Tensor | None,
    training: bool,
    _momentum: float,
    eps: float,
    _cudnn: bool,
) -> wf.Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, training, eps=eps)


@decomposes(aten.batch_norm)
def _batch_norm_that_updates(x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    if not _is_plain_norm(x, weight, bias, mean, variance, *options):
        return NotImplemented
    result, *_, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, *options[:3]
    )
    with torch.no_grad():
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return result


@lowers(aten._native_batch_norm_legit_functional, when=lambda *args: args[5] and _is_plain_norm(*args))
def _batch_norm_with_statistics(
    x: wf.Tensor,
    weight: wf.Tensor | None,
    bias: wf.Tensor | None,
    mean: wf.Tensor,
    variance: wf.Tensor,
    _training: bool,
    momentum: float,
    eps: float,
) -> list[wf.Tensor]:
    running = [each.detach().clone() for each in (mean, variance)]
    result = F.batch_norm(x, running[0], running[1], weight, bias, True, momentum, eps)
    data, axes = widened(x.detach()), [0, *range(2, x.ndim)]
    return [result, wf.mean(data, axes), wf.rsqrt(wf.var(data, axes, correction=0) + eps), *running]


@lowers(aten.group_norm)
def _group_norm(
    x: wf.Tensor, groups: int, weight: wf.Tensor | None, bias: wf.Tensor | None, eps: float, _cudnn: bool
) -> wf.Tensor:
    return F.group_norm(x, groups, weight, bias, eps)


def _in_the_same_layout(x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """As PyTorch's kernel gives it. Its rule for fake tensors forgets channels-last."""
    return torch.empty_like(x), *aten.native_group_norm(x, *args)[1:]


@lowers(aten.native_group_norm, fake=_in_the_same_layout)
def _group_norm_with_statistics(
    x: wf.Tensor,
    weight: wf.Tensor | None,
    bias: wf.Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> list[wf.Tensor]:
    rows = wf.reshape(widened(x), [batch, groups, channels // groups * pixels])
    return [F.group_norm(x, groups, weight, bias, eps), wf.mean(rows, 2), wf.rsqrt(wf.var(rows, 2, correction=0) + eps)]
