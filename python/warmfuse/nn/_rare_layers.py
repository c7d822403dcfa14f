"""The layers of the functions in _compositions.py and _resampling.py, and those for several devices."""

from collections.abc import Callable, Sequence
from typing import Any

from .._core import DType, Error, Tensor
from .._core.collective import ProcessGroup
from .._creation import Place
from . import functional as F
from ._convolution import _BatchNorm
from ._losses import _Loss
from ._module import Module
from ._pooling import Sizes, _Calling

__all__ = [
    "ChannelShuffle",
    "DataParallel",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "LocalResponseNorm",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
    "SyncBatchNorm",
    "TripletMarginWithDistanceLoss",
]


class ChannelShuffle(_Calling):
    _function = staticmethod(F.channel_shuffle)

    def __init__(self, groups: int) -> None:
        self._keep(groups=groups)


class LocalResponseNorm(_Calling):
    _function = staticmethod(F.local_response_norm)

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self._keep(size=size, alpha=alpha, beta=beta, k=k)


class _LPPool(_Calling):
    def __init__(
        self, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
    ) -> None:
        self._keep(norm_type=norm_type, kernel_size=kernel_size, stride=stride, ceil_mode=ceil_mode)


class LPPool1d(_LPPool):
    _function = staticmethod(F.lp_pool1d)


class LPPool2d(_LPPool):
    _function = staticmethod(F.lp_pool2d)


class LPPool3d(_LPPool):
    _function = staticmethod(F.lp_pool3d)


class _MaxUnpool(_Calling):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        self._keep(kernel_size=kernel_size, stride=kernel_size if stride is None else stride, padding=padding)

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Any:  # type: ignore[override]
        return type(self)._function(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class MaxUnpool1d(_MaxUnpool):
    _function = staticmethod(F.max_unpool1d)


class MaxUnpool2d(_MaxUnpool):
    _function = staticmethod(F.max_unpool2d)


class MaxUnpool3d(_MaxUnpool):
    _function = staticmethod(F.max_unpool3d)


class TripletMarginWithDistanceLoss(_Loss):
    def __init__(
        self,
        *,
        distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        self._keep(distance_function=distance_function, margin=margin, swap=swap, reduction=reduction)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        options = {name: getattr(self, name) for name in ("distance_function", "margin", "swap", "reduction")}
        return F.triplet_margin_with_distance_loss(anchor, positive, negative, **options)


class SyncBatchNorm(_BatchNorm):
    """A batch norm, as PyTorch's is in one process. To train it in several is an error."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        if self.training and (self.process_group or ProcessGroup()).size() > 1:
            raise Error("SyncBatchNorm: cannot share its statistics among processes; use BatchNorm or GroupNorm")
        return super().forward(input)


class DataParallel(Module):
    """Calls `module` where it is, as PyTorch's does with at most one GPU. For several, start a process for each."""

    def __init__(
        self, module: Module, device_ids: Sequence[Any] | None = None, output_device: Any = None, dim: int = 0
    ) -> None:
        if device_ids is not None and len(device_ids) > 1:
            raise Error("DataParallel: uses one device; for several, start a process for each")
        self.module = module

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)
