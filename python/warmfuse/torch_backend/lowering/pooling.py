"""Max pooling. One element of a window gets its whole gradient: the last NaN, or else the first of the greatest."""

import math
from collections.abc import Sequence
from typing import Any

import warmfuse as wf
from warmfuse.torch_backend.lowering.table import Out, aten, lowers


def _pool(x: wf.Tensor, windows: Sequence[Sequence[Sequence[int]]], out: Out) -> list[wf.Tensor]:
    """`windows` lists, for each of the last dimensions, the positions in each of its windows."""
    sizes = x.shape[-len(windows) :]
    positions = wf.zeros([1, 1], dtype=wf.int64)
    for size, along in zip(sizes, windows, strict=True):
        width = max(map(len, along))
        # A short window repeats a position, which changes no choice.
        table = wf.tensor([[*window, *[window[0]] * (width - len(window))] for window in along])
        positions = positions[:, None, :, None] * size + table[:, None, :]
        positions = positions.flatten(2, 3).flatten(0, 1)
    planes = wf.reshape(x, [math.prod(x.shape[: -len(windows)]), math.prod(sizes)])
    positions = positions.t()
    seen = wf.index_select(planes.detach(), 1, positions.flatten()).reshape([planes.shape[0], *positions.shape])
    first = wf.amin(wf.where(seen == wf.amax(seen, 1, True), positions, planes.shape[1]), 1)
    last_nan = wf.amax(wf.where(wf.isnan(seen), positions, -1), 1)
    chosen = wf.where(last_nan < 0, first, last_nan)
    return [wf.gather(planes, 1, chosen).reshape(out.shape), chosen.reshape(out.shape)]


def _pools(rank: int, op: Any, adaptive_op: Any) -> None:
    @lowers(op)
    def lower(x: wf.Tensor, *options: Any, out: Out) -> list[wf.Tensor]:
        kernel, stride, padding, dilation = ((each or options[0]) * rank for each in options[:4])
        windows = []
        for at, (size, count) in enumerate(zip(x.shape[-rank:], out.shape[-rank:], strict=True)):
            offsets = [index * dilation[at] - padding[at] for index in range(kernel[at])]
            starts = range(0, count * stride[at], stride[at])
            windows.append([[start + each for each in offsets if 0 <= start + each < size] for start in starts])
        return _pool(x, windows, out)

    @lowers(adaptive_op, when=lambda x, counts: 0 not in counts)
    def adaptive(x: wf.Tensor, _counts: list[int], *, out: Out) -> list[wf.Tensor]:
        windows = [
            [range(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]
            for size, count in zip(x.shape[-rank:], out.shape[-rank:], strict=True)
        ]
        return _pool(x, windows, out)


_pools(2, aten.max_pool2d_with_indices, aten.adaptive_max_pool2d)
_pools(3, aten.max_pool3d_with_indices, aten.adaptive_max_pool3d)
