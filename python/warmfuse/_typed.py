"""New tensors that take their dtype from a class, such as `LongTensor`, or from another tensor."""

import numbers
from collections.abc import Callable
from typing import Any

from . import _core, _creation
from ._core import Device, DType, Error, Tensor

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
]


def _of_sizes_or_data(args: tuple[Any, ...], dtype: DType, device: Device | str | None) -> Tensor:
    if len(args) == 1 and isinstance(args[0], _core.Size):
        return _creation.zeros(args[0], dtype=dtype, device=device)
    if len(args) == 1 and not isinstance(args[0], numbers.Number):
        return _creation.tensor(args[0], dtype=dtype, device=device)
    return _creation.zeros(args or (0,), dtype=dtype, device=device)


class _TensorType(type):
    dtype: DType

    def __call__(cls, *args: Any, device: Device | str | None = None) -> Any:
        """A copy of a list or an array, or zeros of the given sizes."""
        return _of_sizes_or_data(args, cls.dtype, device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype


_TYPES: dict[DType, _TensorType] = {}


def _tensor_type(name: str, dtype: DType) -> Any:
    return _TYPES.setdefault(dtype, _TensorType(name, (), {"dtype": dtype, "__doc__": f"Makes a tensor of {dtype}."}))


BoolTensor = _tensor_type("BoolTensor", DType.bool)
ByteTensor = _tensor_type("ByteTensor", DType.uint8)
IntTensor = _tensor_type("IntTensor", DType.int32)
LongTensor = _tensor_type("LongTensor", DType.int64)
HalfTensor = _tensor_type("HalfTensor", DType.float16)
BFloat16Tensor = _tensor_type("BFloat16Tensor", DType.bfloat16)
FloatTensor = _tensor_type("FloatTensor", DType.float32)
DoubleTensor = _tensor_type("DoubleTensor", DType.float64)


def typed(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """PyTorch's name for the type of this tensor, or the tensor in another dtype, class or named type."""
    if dtype is None:
        return f"torch.{'cuda.' * (self.device.type == 'cuda')}{_TYPES[self.dtype].__name__}"
    if not isinstance(dtype, str):
        return self._to_dtype(dtype.dtype if isinstance(dtype, _TensorType) else dtype)
    for kind in _TYPES.values():
        if dtype.endswith(f".{kind.__name__}"):
            return self.to("cuda" if ".cuda." in dtype else "cpu", kind.dtype)
    raise Error(f"type: there is no type {dtype!r}")


def new(self: Tensor, *args: Any, device: Device | str | None = None) -> Tensor:
    """As `FloatTensor`, in this tensor's dtype and on its device."""
    return _of_sizes_or_data(args, self.dtype, device or self.device)


def _beside(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(
        self: Tensor, *args: Any, dtype: DType | None = None, device: Device | str | None = None, **options: Any
    ) -> Tensor:
        return function(*args, dtype=dtype or self.dtype, device=device or self.device, **options)

    method.__doc__ = f"`{function.__name__}`, by default in this tensor's dtype and on its device."
    return method


METHODS: dict[str, object] = {
    "new": new,
    **{f"new_{name}": _beside(getattr(_creation, name)) for name in ("empty", "full", "ones", "tensor", "zeros")},
}
