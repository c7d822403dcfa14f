"""New tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from . import _core
from ._core import Device, DType, Error, Generator, Tensor
from ._dlpack import from_dlpack
from ._hints import check_hints
from ._lists import from_lists
from ._modes import default_device

__all__ = [
    "arange",
    "as_tensor",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "linspace",
    "logspace",
    "normal",
    "ones",
    "ones_like",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "scalar_tensor",
    "tensor",
    "tril_indices",
    "triu_indices",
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


# NumPy's integers that warmfuse lacks, and those that hold their values.
_HELD_BY = {"int8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64"}


def _make(
    device: Place, requires_grad: bool, hints: dict[str, object], function: Callable[..., Tensor], *args: object
) -> Tensor:
    if hints:
        check_hints(hints)
    if device is None:
        result = function(*args)
    else:
        with default_device(device):
            result = function(*args)
    return result.requires_grad_() if requires_grad else result


def _number(value: float | Tensor) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _filled(size: Size, value: float | Tensor, dtype: DType | None) -> Tensor:
    if not isinstance(value, Tensor):
        return _core.full(size, value, dtype)
    of_number = DType.float32 if value.dtype.is_floating_point else DType.int64
    dtype = dtype or (DType.bool if value.dtype is DType.bool else of_number)
    return _core.zeros(size, dtype).copy_(value.detach().reshape(()).to(_core.get_default_device()))


def _sizes(sizes: tuple[int | Size, ...], size: Size | None) -> object:
    if size is not None and sizes:
        raise TypeError("the size is given twice")
    if size is not None:
        return size
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def _copy(data: object, dtype: DType | None) -> Tensor:
    if isinstance(data, Tensor):
        result = data.detach().clone()
    elif hasattr(data, "astype") and (wider := _HELD_BY.get(str(getattr(data, "dtype", "")))):
        return _copy(data.astype(wider), dtype)
    elif hasattr(data, "__dlpack__"):
        result = from_dlpack(data, copy=True)
    elif hasattr(data, "__array__"):
        result = from_dlpack(data.__array__(), copy=True)
    else:
        return from_lists(data, dtype)
    return result._to_dtype(dtype or result.dtype)._to_device(_core.get_default_device())


def tensor(
    data: object,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of a number, of nested lists, or of any library's array. Python's floats give float32."""
    if device is None and not requires_grad and (plain := _core.from_plain_lists(data, dtype)) is not None:
        return plain
    if isinstance(data, Tensor):
        device = device or data.device
    return _make(device, requires_grad, {}, _copy, data, dtype)


def as_tensor(data: object, dtype: DType | None = None, device: Place = None) -> Tensor:
    """Like `tensor`, but it shares memory and keeps a history where it can."""
    if not isinstance(data, Tensor):
        if not hasattr(data, "__dlpack__") or str(getattr(data, "dtype", "")) in _HELD_BY:
            return tensor(data, dtype=dtype, device=device)
        data, device = from_dlpack(data), device or _core.get_default_device()
    return data.to(device=device, dtype=dtype)


def zeros(
    *sizes: int | Size,
    size: Size | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(device, requires_grad, hints, _core.zeros, _sizes(sizes, size), dtype or DType.float32)


def ones(
    *sizes: int | Size,
    size: Size | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(device, requires_grad, hints, _core.ones, _sizes(sizes, size), dtype or DType.float32)


def rand(
    *sizes: int | Size,
    size: Size | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    """Uniform on [0, 1)."""
    return _make(device, requires_grad, hints, _core.rand, _sizes(sizes, size), dtype or DType.float32, generator)


def randn(
    *sizes: int | Size,
    size: Size | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    return _make(device, requires_grad, hints, _core.randn, _sizes(sizes, size), dtype or DType.float32, generator)


def full(
    size: Size,
    fill_value: float | Tensor,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(device, requires_grad, hints, _filled, size, fill_value, dtype)


def scalar_tensor(
    s: float, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False, **hints: object
) -> Tensor:
    return _make(device, requires_grad, hints, _core.full, (), s, dtype or DType.float32)


def zeros_like(
    input: Tensor, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False, **hints: object
) -> Tensor:
    return _make(device or input.device, requires_grad, hints, _core.zeros, input.shape, dtype or input.dtype)


def ones_like(
    input: Tensor, *, dtype: DType | None = None, device: Place = None, requires_grad: bool = False, **hints: object
) -> Tensor:
    return _make(device or input.device, requires_grad, hints, _core.ones, input.shape, dtype or input.dtype)


def rand_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(device or input.device, requires_grad, hints, _core.rand, input.shape, dtype or input.dtype, generator)


def randn_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(
        device or input.device, requires_grad, hints, _core.randn, input.shape, dtype or input.dtype, generator
    )


def full_like(
    input: Tensor,
    fill_value: float | Tensor,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(device or input.device, requires_grad, hints, _filled, input.shape, fill_value, dtype or input.dtype)


# No op reads memory that nothing wrote, and zeros take none until they are written.
empty = zeros
empty_like = zeros_like


def arange(
    start: float | Tensor = 0,
    end: float | Tensor | None = None,
    step: float | Tensor = 1,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    """`arange(end)`, or `arange(start, end, step)`."""
    if end is None:
        start, end = 0, start
    return _make(device, requires_grad, hints, _core.arange, _number(start), _number(end), _number(step), dtype)


def linspace(
    start: float | Tensor,
    end: float | Tensor,
    steps: int,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(
        device, requires_grad, hints, _core.linspace, _number(start), _number(end), steps, dtype or DType.float32
    )


def logspace(
    start: float | Tensor,
    end: float | Tensor,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(
        device, requires_grad, hints, _core.logspace, _number(start), _number(end), steps, base, dtype or DType.float32
    )


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    return _make(device, requires_grad, hints, _core.eye, n, n if m is None else m, dtype or DType.float32)


def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: DType = DType.int64, device: Place = None, **hints: object
) -> Tensor:
    return _make(device, False, hints, _core.tril_indices, row, col, offset)._to_dtype(dtype)


def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: DType = DType.int64, device: Place = None, **hints: object
) -> Tensor:
    return _make(device, False, hints, _core.triu_indices, row, col, offset)._to_dtype(dtype)


def randint(
    low: int = 0,
    high: int | Size | None = None,
    size: Size | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    """`randint(high, size)`, or `randint(low, high, size)`: uniform in [low, high)."""
    if size is None and isinstance(high, Sequence):
        size, low, high = high, 0, low
    elif high is None:
        low, high = 0, low
    return _make(device, requires_grad, hints, _core.randint, low, high, size, dtype or DType.int64, generator)


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    if high is None:
        low, high = 0, low
    return _make(
        device or input.device,
        requires_grad,
        hints,
        _core.randint,
        low,
        high,
        input.shape,
        dtype or input.dtype,
        generator,
    )


def randperm(
    n: int, *, generator: Generator | None = None, dtype: DType | None = None, device: Place = None, **hints: object
) -> Tensor:
    if dtype in _LONGEST_COUNT and n > _LONGEST_COUNT[dtype]:
        raise Error(f"randperm: {dtype} can tell apart at most {_LONGEST_COUNT[dtype]} positions, and n is {n}")
    return _make(device, False, hints, _core.randperm, n, generator)._to_dtype(dtype or DType.int64)


def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Size | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Place = None,
    requires_grad: bool = False,
    **hints: object,
) -> Tensor:
    """Draws with each element's own mean and standard deviation, or with two numbers and a `size`."""
    if size is not None:
        mean = _make(device, False, hints, _core.full, size, mean, dtype or DType.float32)
    return _make(device, requires_grad, hints, _core.normal, mean, std, generator)
