"""New tensors."""

from collections.abc import Callable, Sequence

from . import _core
from ._core import Device, DType, Error, Tensor
from ._dlpack import from_dlpack
from ._lists import from_lists
from ._modes import default_device

__all__ = [
    "arange",
    "as_tensor",
    "eye",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "tensor",
    "zeros",
    "zeros_like",
]

Size = Sequence[int]
Place = Device | str | None

# How many of 0, 1, 2, ... each dtype holds without a gap.
_LONGEST_COUNT = {
    DType.bool: 2,
    DType.uint8: 2**8,
    DType.int32: 2**31,
    DType.bfloat16: 2**8 + 1,
    DType.float16: 2**11 + 1,
    DType.float32: 2**24 + 1,
}


def _make(device: Place, requires_grad: bool, function: Callable[..., Tensor], *args: object) -> Tensor:
    if device is None:
        result = function(*args)
    else:
        with default_device(device):
            result = function(*args)
    return result.requires_grad_() if requires_grad else result


def _sizes(sizes: tuple[int | Size, ...], size: Size | None) -> object:
    if size is not None and sizes:
        raise TypeError("the size is given twice")
    if size is not None:
        return size
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def _copy(data: object, dtype: DType | None) -> Tensor:
    if isinstance(data, Tensor):
        result = data.detach().clone()
    elif hasattr(data, "__dlpack__"):
        result = from_dlpack(data, copy=True)
    elif hasattr(data, "__array__"):
        result = from_dlpack(data.__array__(), copy=True)
    else:
        return from_lists(data, dtype)
    return result._to_dtype(dtype or result.dtype)._to_device(_core.get_default_device())


def tensor(data: object, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False) -> Tensor:
    """A copy of a number, of nested lists, or of any library's array. Python's floats give float32."""
    if device is None and not requires_grad and (plain := _core.from_plain_lists(data, dtype)) is not None:
        return plain
    if isinstance(data, Tensor):
        device = device or data.device
    return _make(device, requires_grad, _copy, data, dtype)


def as_tensor(data: object, dtype: DType | None = None, device: Place = None) -> Tensor:
    """Like `tensor`, but it shares memory and keeps a history where it can."""
    if not isinstance(data, Tensor):
        if not hasattr(data, "__dlpack__"):
            return tensor(data, dtype=dtype, device=device)
        data, device = from_dlpack(data), device or _core.get_default_device()
    return data.to(device=device, dtype=dtype)


def zeros(
    *sizes: int | Size,
    size: Size | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
) -> Tensor:
    return _make(device, requires_grad, _core.zeros, _sizes(sizes, size), dtype or DType.float32)


def ones(
    *sizes: int | Size,
    size: Size | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
) -> Tensor:
    return _make(device, requires_grad, _core.ones, _sizes(sizes, size), dtype or DType.float32)


def rand(
    *sizes: int | Size,
    size: Size | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform on [0, 1)."""
    return _make(device, requires_grad, _core.rand, _sizes(sizes, size), dtype or DType.float32)


def randn(
    *sizes: int | Size,
    size: Size | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    return _make(device, requires_grad, _core.randn, _sizes(sizes, size), dtype or DType.float32)


def full(
    size: Size, fill_value: float, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False
) -> Tensor:
    return _make(device, requires_grad, _core.full, size, fill_value, dtype)


def zeros_like(
    input: Tensor, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False
) -> Tensor:
    return _make(device or input.device, requires_grad, _core.zeros, input.shape, dtype or input.dtype)


def ones_like(
    input: Tensor, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False
) -> Tensor:
    return _make(device or input.device, requires_grad, _core.ones, input.shape, dtype or input.dtype)


def rand_like(
    input: Tensor, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False
) -> Tensor:
    return _make(device or input.device, requires_grad, _core.rand, input.shape, dtype or input.dtype)


def randn_like(
    input: Tensor, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False
) -> Tensor:
    return _make(device or input.device, requires_grad, _core.randn, input.shape, dtype or input.dtype)


def full_like(
    input: Tensor, fill_value: float, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False
) -> Tensor:
    return _make(device or input.device, requires_grad, _core.full, input.shape, fill_value, dtype or input.dtype)


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
) -> Tensor:
    """`arange(end)`, or `arange(start, end, step)`."""
    if end is None:
        start, end = 0, start
    return _make(device, requires_grad, _core.arange, start, end, step, dtype)


def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
) -> Tensor:
    return _make(device, requires_grad, _core.linspace, start, end, steps, dtype or DType.float32)


def eye(
    n: int, m: int | None = None, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False
) -> Tensor:
    return _make(device, requires_grad, _core.eye, n, n if m is None else m, dtype or DType.float32)


def randint(
    low: int = 0,
    high: int | Size | None = None,
    size: Size | None = None,
    *,
    dtype: DType | None = None,
    device: Place = None,
) -> Tensor:
    """`randint(high, size)`, or `randint(low, high, size)`: uniform in [low, high)."""
    if size is None and isinstance(high, Sequence):
        size, low, high = high, 0, low
    elif high is None:
        low, high = 0, low
    return _make(device, False, _core.randint, low, high, size, dtype or DType.int64)


def randperm(n: int, *, dtype: DType | None = None, device: Place = None) -> Tensor:
    if dtype in _LONGEST_COUNT and n > _LONGEST_COUNT[dtype]:
        raise Error(f"randperm: {dtype} can tell apart at most {_LONGEST_COUNT[dtype]} positions, and n is {n}")
    return _make(device, False, _core.randperm, n)._to_dtype(dtype or DType.int64)
