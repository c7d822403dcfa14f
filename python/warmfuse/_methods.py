"""The methods of Tensor that are written in Python. Importing this adds them."""

import copy
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

from . import _absent, _core, _dlpack, _functions, _in_place, _indexing, _printing, _typed
from ._core import Device, DType, Tensor
from ._hints import layout, memory_format


def parse_target(
    args: tuple[Device | str | DType | Tensor | bool | None, ...], device: Device | str | None, dtype: DType | None
) -> tuple[Device | None, DType | None]:
    """The arguments of `to`, in any of PyTorch's forms."""
    for argument in args:
        if isinstance(argument, Tensor) and device is None and dtype is None:
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, DType) and dtype is None:
            dtype = argument
        elif isinstance(argument, (Device, str)) and device is None:
            device = argument
        elif argument is not None and not isinstance(argument, bool):
            raise TypeError(f"to: expected at most one device and one dtype of warmfuse's, got {argument!r}")
    return None if device is None else Device(device), dtype


def to(
    self: Tensor,
    *args: Device | str | DType | Tensor | bool | None,
    device: Device | str | None = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: memory_format | None = None,
) -> Tensor:
    """Converts to a dtype, moves to a device, or both. Without `copy`, it may return this very tensor."""
    if args and isinstance(args[-1], bool):  # These are `non_blocking`, and then `copy`.
        copy = copy or (args[-1] and len(args) > 1 and isinstance(args[-2], bool))
    device, dtype = parse_target(args, device, dtype)
    result = self if dtype is None or dtype is self.dtype else self._to_dtype(dtype)
    if device is not None and device != self.device:
        result = result._to_device(device)
    return result.clone() if copy and result is self else result


def cpu(self: Tensor, memory_format: memory_format | None = None) -> Tensor:
    return to(self, "cpu")


def cuda(self: Tensor, device: Device | str | int | None = None, non_blocking: bool = False) -> Tensor:
    return to(self, device if isinstance(device, (Device, str)) else f"cuda:{device or 0}")


def pin_memory(self: Tensor) -> Tensor:
    """A copy. warmfuse chooses by itself how memory reaches a GPU."""
    return self.clone()


def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, other)


def is_contiguous(self: Tensor, memory_format: memory_format | None = None) -> bool:
    """Whether it would be in PyTorch."""
    if memory_format is None or memory_format.rank is None:
        return self._is_contiguous()
    return self.ndim == memory_format.rank and self.detach().movedim(1, -1)._is_contiguous()


def contiguous(self: Tensor, memory_format: memory_format | None = None) -> Tensor:
    """This tensor if it is contiguous, and otherwise a copy that is. No op needs it."""
    if is_contiguous(self, memory_format):
        return self
    if memory_format is None or memory_format.rank is None:
        return self._contiguous()
    return self.movedim(1, -1)._contiguous().movedim(-1, 1)


def stride(self: Tensor, dim: int | None = None) -> Any:
    """Those that PyTorch would have. Kernels choose their own layout."""
    return self._strides() if dim is None else self._strides()[dim]


def view_as(self: Tensor, other: Tensor) -> Tensor:
    return self.view(other.shape)


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return self.reshape(other.shape)


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return self.expand(other.shape)


class _History:
    """Stands for the history of a tensor that is no leaf."""

    def __repr__(self) -> str:
        return "<Backward>"


def grad_fn(self: Tensor) -> object:
    """None for a leaf. Any other value tells no more than that."""
    return None if self.is_leaf else _History()


def is_cpu(self: Tensor) -> bool:
    return self.device.type == "cpu"


def is_cuda(self: Tensor) -> bool:
    return self.device.type == "cuda"


def _conversion(dtype: DType) -> Callable[..., Tensor]:
    def convert(self: Tensor, memory_format: memory_format | None = None) -> Tensor:
        return self if self.dtype is dtype else self._to_dtype(dtype)

    return convert


def tolist(self: Tensor) -> Any:
    """The elements as nested lists."""
    items, shape = self._values(), self.shape
    for dim in reversed(range(len(shape))):
        size = shape[dim]
        items = [items[i * size : (i + 1) * size] for i in range(math.prod(shape[:dim]))]
    return items[0]


def iterate(self: Tensor) -> Iterator[Tensor]:
    if self.ndim == 0:
        raise TypeError("iteration over a 0-d tensor")
    return iter(self.unbind())


def contains(self: Tensor, element: Tensor | float) -> bool:
    return bool(self.eq(element).any())


def _restore(
    kind: type[Tensor], data: bytes, shape: tuple[int, ...], dtype: str, device: str, requires_grad: bool
) -> Tensor:
    return _in_elements_of(_core.from_bytes(data, shape, DType[dtype]).to(device), kind).requires_grad_(requires_grad)


def reduce(self: Tensor) -> tuple[Any, ...]:
    """For pickle: the values, without a history or a gradient."""
    state = (type(self), self._bytes(), tuple(self.shape), self.dtype.name, str(self.device), self.requires_grad)
    return _restore, state, getattr(self, "__dict__", None)


def _in_elements_of(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    result = kind.__new__(kind)
    Tensor.__init__(result, tensor)
    return result


def shallow_copy(self: Tensor) -> Tensor:
    """Another tensor in the same elements, without a history or a gradient."""
    result = _in_elements_of(self, type(self)).requires_grad_(self.requires_grad)
    getattr(result, "__dict__", {}).update(getattr(self, "__dict__", {}))
    return result


def deep_copy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    """Tensors that are copied together share elements as their originals do."""
    copied = memo.setdefault(id(_core.Copier), _core.Copier()).copy(self)
    result = memo[id(self)] = _in_elements_of(copied, type(self))
    _core.rebind(result, copied)
    getattr(result, "__dict__", {}).update(copy.deepcopy(getattr(self, "__dict__", {}), memo))
    return result


def _spelled_out(annotation: Any) -> Any:
    """The generator of the stubs misprints `A | B`."""
    return typing.Union[annotation.__args__] if isinstance(annotation, types.UnionType) else annotation  # noqa: UP007


def _copied(function: types.FunctionType) -> types.FunctionType:
    """One that can be given a method's name."""
    twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


# Those that are named after Python's types come last, so that they hide none in the stubs.
_METHODS: dict[str, object] = {
    "__array__": _dlpack.to_array,
    "__array_ufunc__": None,  # Or arithmetic with an array would silently give an array.
    "__contains__": contains,
    "__copy__": shallow_copy,
    "__deepcopy__": deep_copy,
    "__dlpack__": _dlpack.to_capsule,
    "__dlpack_device__": _dlpack.device_of,
    "__format__": _printing.format_with,
    "__getitem__": _indexing.get_item,
    "__iter__": iterate,
    "__reduce__": reduce,
    "__repr__": _printing.represent,
    "__setitem__": _indexing.set_item,
    **{name: _copied(getattr(_functions, name)) for name in _functions.METHODS},
    **_in_place.METHODS,
    **_typed.METHODS,
    **_absent.METHODS,
    "expand_as": expand_as,
    "grad_fn": property(grad_fn),
    "is_contiguous": is_contiguous,
    "is_cpu": property(is_cpu),
    "is_cuda": property(is_cuda),
    **dict.fromkeys(("is_meta", "is_mps", "is_nested", "is_quantized", "is_sparse"), False),
    "layout": layout.strided,
    "pin_memory": pin_memory,
    "reshape_as": reshape_as,
    "stride": stride,
    "contiguous": contiguous,
    "cpu": cpu,
    "cuda": cuda,
    "numpy": _dlpack.to_numpy,
    "to": to,
    "tolist": tolist,
    "type_as": type_as,
    "view_as": view_as,
    "bfloat16": _conversion(DType.bfloat16),
    "byte": _conversion(DType.uint8),
    "double": _conversion(DType.float64),
    "half": _conversion(DType.float16),
    "long": _conversion(DType.int64),
    "type": _typed.typed,
    "bool": _conversion(DType.bool),
    "float": _conversion(DType.float32),
    "int": _conversion(DType.int32),
}
for _name, _method in _METHODS.items():
    if inspect.isfunction(_code := _method.fget if isinstance(_method, property) else _method):
        _code.__name__, _code.__qualname__, _code.__module__ = _name, f"Tensor.{_name}", Tensor.__module__
        _code.__annotations__ = {key: _spelled_out(value) for key, value in _code.__annotations__.items()}
    setattr(Tensor, _name, _method)
for _alias, _name in _functions.METHOD_ALIASES.items():
    setattr(Tensor, _alias, vars(Tensor)[_name])
