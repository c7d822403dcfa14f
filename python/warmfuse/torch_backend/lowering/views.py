"""Views, how a write to one reaches its parent, and other rearrangements."""

import functools
import math
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import Lowering, Out, aten, decomposes, flattened, lowers, sliced


@decomposes(aten._reshape_alias)
def _reshape_alias(x: torch.Tensor, shape: list[int], _strides: list[int]) -> torch.Tensor:
    return x.view(shape)


@lowers(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
def _reshape(x: wf.Tensor, *_: Any, out: Out) -> wf.Tensor:
    return x if list(x.shape) == out.shape else wf.reshape(x, out.shape)


RESHAPE = Lowering("reshape", _reshape, lambda args, dtype, shape, device: args[0].reshape(shape), takes_out=True)


@lowers(aten.expand)
def _expand(x: wf.Tensor, *_: Any, out: Out) -> wf.Tensor:
    return wf.broadcast_to(x, out.shape)


@lowers(aten.slice.Tensor)
def _slice(x: wf.Tensor, dim: int, start: int | None, end: int | None, step: int) -> wf.Tensor:
    return sliced(x, dim, start or 0, x.shape[dim] if end is None else end, step)


lowers(aten.select.int)(wf.select)
lowers(aten.permute)(wf.permute)
lowers(aten.transpose.int)(wf.transpose)
lowers(aten.t)(wf.t)
lowers(aten.repeat)(wf.Tensor.repeat)
lowers(aten.diagonal.default)(wf.diagonal)
lowers(aten.unfold)(wf.Tensor.unfold)
lowers(aten.flip)(wf.flip)
lowers(aten.roll)(wf.roll)


@decomposes(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def _split_with_sizes(x: torch.Tensor, sizes: list[int], dim: int = 0) -> list[torch.Tensor]:
    parts, start = [], 0
    for size in sizes:
        parts.append(aten.slice(x, dim, start, start + size))
        start += size
    return parts


@decomposes(aten.unsafe_split)
def _unsafe_split(x: torch.Tensor, size: int, dim: int = 0) -> Any:
    return aten.split(x, size, dim)


@decomposes(aten.unbind.int)
def _unbind(x: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


def _scatters_into(view: Any, op: Any) -> None:
    @decomposes(op)
    def decompose(x: torch.Tensor, source: torch.Tensor, *args: Any) -> torch.Tensor:
        result = x.clone()
        view(result, *args).copy_(source)
        return result


_scatters_into(aten.slice.Tensor, aten.slice_scatter)
_scatters_into(aten.select.int, aten.select_scatter)
_scatters_into(aten.diagonal.default, aten.diagonal_scatter)


@lowers(aten.cat.default)
def _cat(parts: list[wf.Tensor], dim: int, *, out: Out) -> wf.Tensor:
    # An empty vector may stand among tensors of any shape.
    shape = list(out.shape)
    shape[dim if len(shape) > 1 else 0] = 0
    joined = [(wf.reshape(part, shape) if list(part.shape) == [0] else part).to(out.dtype) for part in parts]
    return wf.cat(joined, dim if len(shape) > 1 else 0)


@lowers(aten.constant_pad_nd)
def _pad(x: wf.Tensor, widths: list[int], value: Any) -> wf.Tensor:
    return F.pad(x, widths, value=value)


@functools.cache
def put_back(view: Lowering) -> Lowering:
    """From a parent, a new value for its `view`, and the view's arguments, to the parent's new value."""

    def lower(parent: wf.Tensor, new: wf.Tensor, args: list[Any], *, out: Out) -> wf.Tensor:
        if view.function is _reshape or view.name in ("aten.alias.default", "aten.detach.default"):
            return _reshape(new, out=out)
        if view.function in (wf.t, wf.transpose):
            return view.function(new, *args)  # type: ignore[no-any-return]
        if view.function is wf.select:
            dim, index = args
            return _splice(parent, wf.unsqueeze(new, dim % parent.ndim), dim, index % parent.shape[dim])
        if view.function is _slice and args[3] == 1:
            return _splice(parent, new, args[0], slice(args[1], None).indices(parent.shape[args[0]])[0])
        # Any view can say which elements it has, by being taken of their positions.
        count = math.prod(out.shape)
        positions = view.apply([wf.reshape(wf.arange(count), out.shape), *args], Out(wf.int64, list(new.shape)))
        flat = [flattened(each) for each in (parent, positions, new)]
        return wf.reshape(wf.index_copy(flat[0], 0, flat[1], flat[2]), out.shape)

    def eager(args: list[Any], dtype: torch.dtype, shape: list[int], device: torch.device) -> torch.Tensor:
        parent, new, view_args = args
        if view.name == "aten.detach.default":
            return new  # type: ignore[no-any-return]
        result: torch.Tensor = parent.clone()
        view.eager([result, *view_args], dtype, list(new.shape), device).copy_(new)
        return result

    return Lowering(f"a write through {view.name}", lower, eager, takes_out=True)


def _splice(parent: wf.Tensor, part: wf.Tensor, dim: int, start: int) -> wf.Tensor:
    end = start + part.shape[dim]
    return wf.cat([sliced(parent, dim, 0, start), part, sliced(parent, dim, end, parent.shape[dim])], dim)
