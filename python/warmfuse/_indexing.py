"""`x[index]` and `x[index] = value`, written in ops."""

import operator
from typing import Any

from . import _core
from ._core import DType, Error, Tensor
from ._core.ops import where
from ._creation import full, tensor

Part = int | slice | Tensor | None


def _is_number(index: Tensor) -> bool:
    return index.ndim == 0 and index.dtype is not DType.bool


def _part(item: Any, device: Any) -> Part:
    if item is None or isinstance(item, slice):
        return item
    if not isinstance(item, Tensor):
        if not isinstance(item, (bool, list, tuple, range)) and not hasattr(item, "__array__"):
            try:
                return operator.index(item)
            except TypeError:
                raise IndexError(f"an index cannot be a {type(item).__name__}") from None
        if getattr(item, "ndim", None) == 0 and type(item.item()) is int:
            return operator.index(item)
        is_empty = isinstance(item, (list, tuple, range)) and not item
        item = tensor(item, dtype=DType.int64 if is_empty else None, device=device)
    assert isinstance(item, Tensor)
    if item.dtype not in (DType.bool, DType.int32, DType.int64):
        raise IndexError(f"an index must be of int64, int32 or bool, not {item.dtype}")
    # In a compiled function, reading the number would split the program, and make another for each value.
    return int(item) if _is_number(item) and not _core.is_compiling() else item


def _width(part: Part) -> int:
    """How many dimensions it indexes."""
    if isinstance(part, Tensor) and part.dtype is DType.bool:
        return part.ndim
    return 0 if part is None else 1


def _parts(x: Tensor, index: Any) -> list[Part]:
    """The index without its Ellipsis."""
    if (
        isinstance(index, list)
        and len(index) < 32
        and any(isinstance(item, (list, tuple, range, Tensor)) for item in index)
    ):
        # PyTorch reads one so short as a tuple, and has announced that it will read it as one tensor.
        raise IndexError("a list of lists is an ambiguous index; write tuple(index) or tensor(index)")
    parts: list[Part] = []
    gap = None
    for item in index if isinstance(index, tuple) else (index,):
        if item is not Ellipsis:
            parts.append(item if type(item) in (int, slice) else _part(item, x.device))
        elif gap is None:
            gap = len(parts)
        else:
            raise IndexError("an index can have only one Ellipsis")
    left = x.ndim - sum(map(_width, parts))
    if left < 0:
        raise IndexError(f"too many indices for a tensor of shape {list(x.shape)}")
    if gap is not None:
        parts[gap:gap] = [slice(None)] * left
    return parts


def _position(index: int, size: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for a dimension of size {size}")
    return index % size


def _bounds(part: slice, size: int) -> tuple[int, int, int]:
    start, end, step = part.indices(size)
    if step < 0:
        raise ValueError("the step of a slice must be positive; use flip()")
    return start, max(start, end), min(step, size + 1)


def _view(x: Tensor, parts: list[Part]) -> tuple[Tensor, list[Tensor | None]]:
    """Applies the numbers, slices and Nones. What is left are tensors of positions, with None for a whole dimension."""
    lookups: list[Tensor | None] = []
    dim = 0
    for part in parts:
        if isinstance(part, slice):
            size = x.size(dim)
            bounds = _bounds(part, size)
            if bounds != (0, size, 1):
                x = x._slice(dim, *bounds)
        elif isinstance(part, int):
            x = x.select(dim, _position(part, x.size(dim)))
            continue
        elif part is None:
            x = x.unsqueeze(dim)
        elif part.dtype is not DType.bool:
            lookups += [*[None] * (dim - len(lookups)), part]
        else:
            if part.ndim == 0:
                x, part = x.unsqueeze(dim), part.unsqueeze(0)
            if part.shape != x.shape[dim : dim + part.ndim]:
                raise IndexError(f"a mask of {list(part.shape)} does not fit {list(x.shape)} at dimension {dim}")
            lookups += [*[None] * (dim - len(lookups)), *part.nonzero().unbind(1)]
            dim += part.ndim - 1
        dim += 1
    return x, lookups


def _get(x: Tensor, parts: list[Part]) -> Tensor:
    view, lookups = _view(x, parts)
    if lookups:
        return view._index(lookups)
    return x.view(x.shape) if view is x else view


def get_item(self: Tensor, index: Any) -> Tensor:
    if (plain := self._at_plain_index(index)) is not None:
        return plain
    parts = _parts(self, index)
    found = _get(self, parts)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if tensors and all(map(_is_number, tensors)):  # Eagerly it would be a view.
        _core.refuse_writes_to_lookup(found)
    return found


def _fitted(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    while value.ndim > len(shape) and value.size(0) == 1:
        value = value.squeeze(0)
    if value.ndim > len(shape) or any(a not in (1, b) for a, b in zip(value.shape[::-1], shape[::-1], strict=False)):
        raise Error(f"cannot assign a value of {list(value.shape)} to elements of {list(shape)}")
    return value if value.shape == shape else value.expand(shape)


def _put(x: Tensor, parts: list[Part], value: Tensor) -> None:
    mask = parts[0] if len(parts) == 1 else None
    if isinstance(mask, Tensor) and mask.dtype is DType.bool and mask.shape == x.shape[: mask.ndim] and value.ndim == 0:
        chosen = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        x._update("x[index] = value", lambda: where(chosen, value, x))  # This reads no count.
    else:
        view, lookups = _view(x, parts)
        view.index_put_(lookups, value)


def set_item(self: Tensor, index: Any, value: Tensor | float) -> None:
    parts = _parts(self, index)
    looks_up = any(isinstance(part, Tensor) for part in parts)
    if isinstance(value, (int, float)):
        if not looks_up:
            _view(self, parts)[0].fill_(value)
            return
        value = full((), value, dtype=self.dtype, device=self.device)
    elif not isinstance(value, Tensor):
        value = tensor(value, dtype=self.dtype, device=self.device)
    source = value.to(self.device, self.dtype)
    if looks_up:
        _put(self, parts, source)
    else:
        target = _view(self, parts)[0]
        target.copy_(_fitted(source, target.shape))
