"""Tensors from nested lists."""

import array
import functools
import numbers
from typing import Any

from . import _core
from ._core import DType, Error, Tensor
from ._core.ops import promote_types

_PLAIN = (float, int, bool, list, tuple)
_RANGES = {DType.uint8: range(256), DType.int32: range(-(2**31), 2**31), DType.int64: range(-(2**63), 2**63)}


def _flatten(data: object) -> tuple[list[int], list[Any], set[DType]]:
    """The shape of nested lists, their elements, and the dtypes of those. Tensors and arrays in them count as lists."""
    shape: list[int] = []
    level: list[Any] = [data]
    plain = level  # What did not come out of a tensor or an array.
    dtypes: set[DType] = set()
    while level:
        if not all(type(item) in _PLAIN for item in level):
            dtypes.update(_dtype_of(item) for item in level if hasattr(item, "tolist"))
            plain = [item for item in plain if not hasattr(item, "tolist")]
            level = [item.tolist() if hasattr(item, "tolist") else item for item in level]
        lengths = {len(item) if isinstance(item, (list, tuple, range)) else None for item in level}
        if len(lengths) > 1:
            raise ValueError(f"tensor: the lists at depth {len(shape)} differ in length")
        length = lengths.pop()
        if length is None:
            break
        if len(shape) == _core.max_rank:
            raise Error(f"tensor: a tensor has at most {_core.max_rank} dimensions")
        shape.append(length)
        level = [element for item in level for element in item]
        plain = [element for item in plain for element in item] if dtypes else level
    return shape, level, dtypes | {_dtype_for(kind) for kind in set(map(type, plain))}


def _dtype_for(kind: type) -> DType:
    if kind is bool:
        return DType.bool
    if not issubclass(kind, numbers.Real):
        raise TypeError(f"tensor: an element cannot be a {kind.__name__}")
    return DType.int64 if issubclass(kind, numbers.Integral) else DType.float32


def _dtype_of(item: Any) -> DType:
    """An array's own dtype if warmfuse has it, or else that of its elements as Python's numbers."""
    name = str(getattr(item, "dtype", "")).rpartition(".")[2]
    if name in DType.__members__:
        return DType[name]
    element = item.tolist()
    while isinstance(element, list):
        element = element[0] if element else 0.0
    return _dtype_for(type(element))


def from_lists(data: object, dtype: DType | None) -> Tensor:
    shape, values, dtypes = _flatten(data)
    dtype = dtype or functools.reduce(promote_types, dtypes or [DType.float32])
    if dtype in _RANGES:
        if any(kind.is_floating_point for kind in dtypes):
            values = [int(value) for value in values]
        if values and (int(min(values)) not in _RANGES[dtype] or int(max(values)) not in _RANGES[dtype]):
            raise OverflowError(f"tensor: the values from {min(values)} to {max(values)} do not fit {dtype}")
        code, stored = "q", DType.int64
    else:
        code, stored = ("f", DType.float32) if dtype is DType.float32 else ("d", DType.float64)
    return _core.from_bytes(array.array(code, values).tobytes(), shape, stored)._to_dtype(dtype)
