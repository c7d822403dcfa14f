"""Layers that take the size of their input from the first that they see."""

import inspect
import math
from typing import Any, ClassVar

from .._core import Error, Tensor
from . import _convolution as images
from ._layers import Linear
from ._members import own_state
from ._module import Module

__all__ = [
    "LazyBatchNorm1d",
    "LazyBatchNorm2d",
    "LazyBatchNorm3d",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
    "LazyLinear",
]

#: The shape of a tensor that has none yet: no layer has such a one. It holds NaN, so that a write to it shows.
_PLACEHOLDER = (1,) * 6


class _Lazy(Module):
    _becomes: ClassVar[Any]
    _size_name: ClassVar[str] = "num_features"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the ordinary layer's arguments but the first. Its tensors have no size until it is called or loaded.

        It then turns into the ordinary layer.
        """
        self._arguments = args, kwargs
        given = inspect.signature(self._becomes.__init__).bind(self, 0, *args, **kwargs).arguments
        self._becomes.__init__(self, given.get("groups", 1), *args, **kwargs)  # The least size that it can have.
        setattr(self, self._size_name, 0)
        for tensor in own_state(self).values():
            if tensor.is_floating_point():
                tensor.data = tensor.new_full(_PLACEHOLDER, math.nan)

    def has_uninitialized_params(self) -> bool:
        return "_arguments" in vars(self)

    def _size_in(self, input: Tensor) -> int:
        return input.size(1)

    def _size_for(self, weight: Tensor) -> int:
        return len(weight)

    def _materialise(self, size: int) -> None:
        args, kwargs = self._arguments
        made = self._becomes(size, *args, **kwargs)
        for name, tensor in own_state(self).items():
            tensor.data = getattr(made, name).detach().to(tensor)
        setattr(self, self._size_name, size)
        del self._arguments
        if type(self) is globals().get(type(self).__name__):
            self.__class__ = self._becomes

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        becomes = self._becomes
        if self.has_uninitialized_params():
            if not all(each.isnan() for each in self.parameters(recurse=False)):
                raise Error(f"{type(self).__name__}: was initialised before it had a size; call it first")
            self._materialise(self._size_in(input))
        return becomes.forward(self, input, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        given = state_dict.get(prefix + "weight", state_dict.get(prefix + "running_mean"))
        if self.has_uninitialized_params() and given is not None and given.shape != _PLACEHOLDER:
            self._materialise(self._size_for(given))
        Module._load_from_state_dict(self, state_dict, prefix, *args)


class LazyLinear(_Lazy, Linear):
    _becomes, _size_name = Linear, "in_features"

    def _size_in(self, input: Tensor) -> int:
        return input.size(-1)

    def _size_for(self, weight: Tensor) -> int:
        return weight.shape[1]


class _LazyConv(_Lazy):
    _size_name = "in_channels"

    def _size_in(self, input: Tensor) -> int:
        return input.size(int(-1 - self._axes))

    def _size_for(self, weight: Tensor) -> int:
        return len(weight) if self.transposed else int(weight.shape[1] * self.groups)


def _lazy(base: type[_Lazy], layer: type[Module]) -> Any:
    return type(f"Lazy{layer.__name__}", (base, layer), {"_becomes": layer, "__module__": __name__})


LazyConv1d = _lazy(_LazyConv, images.Conv1d)
LazyConv2d = _lazy(_LazyConv, images.Conv2d)
LazyConv3d = _lazy(_LazyConv, images.Conv3d)
LazyConvTranspose1d = _lazy(_LazyConv, images.ConvTranspose1d)
LazyConvTranspose2d = _lazy(_LazyConv, images.ConvTranspose2d)
LazyConvTranspose3d = _lazy(_LazyConv, images.ConvTranspose3d)
LazyBatchNorm1d = _lazy(_Lazy, images.BatchNorm1d)
LazyBatchNorm2d = _lazy(_Lazy, images.BatchNorm2d)
LazyBatchNorm3d = _lazy(_Lazy, images.BatchNorm3d)
