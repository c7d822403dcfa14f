"""A tensor as text, in PyTorch's manner."""

import math
from collections.abc import Callable
from typing import Any

from ._core import DType, Tensor
from ._trees import leaves_of

_MOST_PRINTED = 1000
_PRINTED_AT_AN_EDGE = 3


def _nested_text(items: Any, write: Callable[[Any], str], ndim: int, indent: int) -> str:
    if ndim == 0:
        return write(items)
    separator = ", " if ndim == 1 else "," + "\n" * (ndim - 1) + " " * (indent + 1)
    return (
        "[" + separator.join("..." if i is ... else _nested_text(i, write, ndim - 1, indent + 1) for i in items) + "]"
    )


def _edges(tensor: Tensor) -> Any:
    """As `tolist`, with an Ellipsis for the middle of each long dimension."""
    if tensor.ndim == 0 or (tensor.ndim == 1 and len(tensor) <= 2 * _PRINTED_AT_AN_EDGE):
        return tensor.tolist()
    size, edge = len(tensor), _PRINTED_AT_AN_EDGE
    positions = range(size) if size <= 2 * edge else [*range(edge), None, *range(size - edge, size)]
    return [... if i is None else _edges(tensor.select(0, i)) for i in positions]


def _number_format(values: list[Any]) -> Callable[[Any], str]:
    sizes = [abs(value) for value in values if isinstance(value, float) and math.isfinite(value) and value]
    pattern = "{}"
    if values and isinstance(values[0], float):
        if sizes and (max(sizes) >= 1e8 or min(sizes) < 1e-4):
            pattern = "{:.4e}"
        else:
            pattern = "{:#.0f}" if all(size.is_integer() for size in sizes) else "{:.4f}"
    width = max((len(pattern.format(value)) for value in values), default=0)
    return lambda value: pattern.format(value).rjust(width)


def represent(self: Tensor) -> str:
    values = self.detach()
    items = values.tolist() if values.numel() <= _MOST_PRINTED else _edges(values)
    parts = [
        _nested_text(
            items, _number_format([item for item in leaves_of(items) if item is not ...]), self.ndim, len("tensor(")
        )
    ]
    if self.numel() == 0:
        parts = ["[]", f"size={self.shape}"]
    if self.device.type != "cpu":
        parts.append(f"device='{self.device}'")
    if self.dtype not in (DType.float32, DType.int64, DType.bool):
        parts.append(f"dtype={self.dtype}")
    if self.requires_grad:
        parts.append("requires_grad=True")
    return f"tensor({', '.join(parts)})"


def format_with(self: Tensor, format_spec: str) -> str:
    return format(self.item(), format_spec) if self.ndim == 0 else object.__format__(self, format_spec)
