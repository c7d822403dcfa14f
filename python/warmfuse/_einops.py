"""Lets einops, which many models are written with, take warmfuse's tensors. It finds a back end by its class."""

from collections.abc import Mapping, Sequence
from typing import Any

from einops._backends import AbstractBackend

from ._core import Tensor, ops


class Backend(AbstractBackend):  # type: ignore[misc, unused-ignore]
    framework_name = "warmfuse"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(axes)

    def reduce(self, x: Any, operation: str, axes: Sequence[int]) -> Any:
        if operation in ("min", "max", "sum", "mean"):
            return getattr(x, f"a{operation}" if operation in ("min", "max") else operation)(axes)
        for axis in sorted(axes, reverse=True):
            x = getattr(x, operation)(axis)
        return x

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return x.unsqueeze(new_position)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: Mapping[int, int]) -> Tensor:
        for position in pos2len:
            x = x.unsqueeze(position)
        return x.expand([pos2len.get(axis, -1) for axis in range(n_axes)])

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.stack(tensors)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return ops.cat(tensors, axis)

    def einsum(self, pattern: str, *x: Tensor) -> Tensor:
        return ops.einsum(pattern, *x)
