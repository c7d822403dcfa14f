"""Convolutions, and the norms that go with them. They are defined in warmfuse/nn/convolution.h."""

from collections.abc import Sequence

from .._core import DType, Error, Tensor, layers
from .._creation import Place
from . import init
from ._layers import _Trained
from ._members import Parameter, stand_in

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
]

Sizes = int | Sequence[int]


class _Convolution(_Trained):
    _axes: int
    weight: Parameter
    bias: Parameter | None
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str

    def _describe(self, in_channels: int, out_channels: int, kernel_size: Sizes) -> None:
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,) * self._axes

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}, groups={self.groups}, bias={self.bias is not None}"
        )


class _Conv(_Convolution):
    _definition = layers.Conv
    transposed = False

    @property
    def output_padding(self) -> tuple[int, ...]:
        return (0,) * self._axes

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        self._describe(in_channels, out_channels, kernel_size)
        options = stride, padding, dilation, groups, bias, padding_mode
        self._start(self._axes, in_channels, out_channels, kernel_size, *options, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        if type(self)._conv_forward is _Conv._conv_forward:
            return layers.Conv.forward(self, input)
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With another weight and bias. Subclasses that were written for PyTorch call it, or replace it."""
        options = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups", "padding_mode")}
        return layers.Conv.forward(stand_in(**options, weight=weight, bias=bias), input)


class Conv1d(_Conv):
    _axes = 1


class Conv2d(_Conv):
    _axes = 2


class Conv3d(_Conv):
    _axes = 3


class _ConvTranspose(_Convolution):
    _definition = layers.ConvTranspose
    transposed = True
    output_padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Place = None,
        dtype: DType | None = None,
    ) -> None:
        if padding_mode != "zeros":
            raise Error(f'{type(self).__name__}: padding_mode is "{padding_mode}", and must be "zeros"')
        self.padding_mode = padding_mode
        self._describe(in_channels, out_channels, kernel_size)
        options = stride, padding, output_padding, groups, bias, dilation
        self._start(self._axes, in_channels, out_channels, kernel_size, *options, device=device, dtype=dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return layers.ConvTranspose.forward(self, input, output_size or ())


class ConvTranspose1d(_ConvTranspose):
    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    _axes = 2


class ConvTranspose3d(_ConvTranspose):
    _axes = 3


class _RunningNorm(_Trained):
    _version = 2
    _added_later = ("num_batches_tracked",)
    _axes: int
    eps: float
    momentum: float | None
    track_running_stats: bool
    weight: Parameter | None
    bias: Parameter | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Place = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = num_features
        self.affine = affine
        options = eps, momentum, affine, track_running_stats, bias
        self._start(self._axes, num_features, *options, device=device, dtype=dtype)

    def reset_running_stats(self) -> None:
        """Forgets the batches so far."""
        for state, start in (self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0):
            if state is not None:
                init.constant_(state, start)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_RunningNorm):
    """By itself, as in PyTorch, it takes an input with any number of dimensions after the channels."""

    _definition = layers.BatchNorm
    _axes = 1

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(self, (BatchNorm1d, BatchNorm2d, BatchNorm3d)):
            return layers.BatchNorm.forward(self, input)
        return layers.BatchNorm.forward(self, input.unsqueeze(2).flatten(2)).view(input.shape)


class BatchNorm1d(_BatchNorm):
    _axes = 1


class BatchNorm2d(_BatchNorm):
    _axes = 2


class BatchNorm3d(_BatchNorm):
    _axes = 3


class _InstanceNorm(_RunningNorm):
    _definition = layers.InstanceNorm

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Place = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return layers.InstanceNorm.forward(self, input)


class InstanceNorm1d(_InstanceNorm):
    _axes = 1


class InstanceNorm2d(_InstanceNorm):
    _axes = 2


class InstanceNorm3d(_InstanceNorm):
    _axes = 3


class GroupNorm(_Trained):
    _definition = layers.GroupNorm
    num_groups: int
    eps: float
    weight: Parameter | None
    bias: Parameter | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Place = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_channels = num_channels
        self.affine = affine
        self._start(num_groups, num_channels, eps, affine, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layers.GroupNorm.forward(self, input)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
