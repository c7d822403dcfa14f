"""Reading images between their pixels."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import Op, Out, aten, flattened, is_real, lowers, widened, with_zero_gradient

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _scales_give_size(x: torch.Tensor, size: list[int], _align_corners: bool, *scales: float | None) -> bool:
    """So it is when `interpolate` calls the op."""
    axes = zip(x.shape[2:], size, scales, strict=True)
    return is_real(x) and (not any(scales) or all(scale and math.floor(old * scale) == new for old, new, scale in axes))


def _antialiased(op: Op, mode: str) -> None:
    @lowers(op, when=_scales_give_size, slow=True)
    def lower(x: wf.Tensor, size: list[int], align_corners: bool, *scales: float | None) -> wf.Tensor:
        factors = [scale for scale in scales if scale]
        by_size = align_corners or not factors
        return F.interpolate(
            x, size if by_size else None, None if by_size else factors, mode, align_corners, None, True
        )


_antialiased(aten._upsample_bilinear2d_aa.default, "bilinear")
_antialiased(aten._upsample_bicubic2d_aa.default, "bicubic")


def _brought_inside(position: wf.Tensor, size: int, padding: int, align_corners: bool) -> wf.Tensor:
    """A position on the border gets no gradient, and NaN goes to 0."""
    if padding == _ZEROS:
        return position
    edge, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span > 0:
        phase = wf.remainder(wf.abs(position - edge), 2 * span)
        position = wf.where(phase < span, phase, 2 * span - phase) + edge
    return wf.where(position > 0, wf.where(position < size - 1, position, size - 1), 0)


def _cubic_weight(distance: wf.Tensor, is_near: bool) -> wf.Tensor:
    """Keys's kernel with a = -3/4, for a distance of up to 1, or from 1 to 2."""
    if is_near:
        return (1.25 * distance - 2.25) * distance * distance + 1
    return ((3.75 - 0.75 * distance) * distance - 6) * distance + 3


def _taps(
    coordinate: wf.Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> Iterator[tuple[wf.Tensor, wf.Tensor]]:
    """Along one axis, each pixel that counts towards a coordinate in [-1, 1], with its weight."""
    position = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    if mode != _CUBIC:
        position = _brought_inside(position, size, padding, align_corners)
    if mode == _NEAREST:
        yield wf.round(position.detach()), with_zero_gradient(wf.ones_like(position), position)
        return
    below = wf.floor(position.detach())
    past = position - below
    if mode == _LINEAR:
        yield from ((below, 1 - past), (below + 1, past))
        return
    for step in range(-1, 3):
        weight = _cubic_weight(past - step if step <= 0 else step - past, step in (0, 1))
        yield _brought_inside(below + step, size, padding, align_corners), weight


def _has_pixels(x: torch.Tensor, grid: torch.Tensor, mode: int, *_: object) -> bool:
    return is_real(x) and x.dtype == grid.dtype and 0 not in x.shape[2:] and (mode != _CUBIC or x.dim() == 4)


@lowers(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, when=_has_pixels, slow=True)
def _grid_sample(x: wf.Tensor, grid: wf.Tensor, mode: int, padding: int, align_corners: bool, *, out: Out) -> wf.Tensor:
    """Each tap reads a row that holds all channels of a pixel."""
    batch, channels, *sizes = x.shape
    points = math.prod(out.shape[2:])
    pixels = wf.reshape(wf.permute(widened(x), [0, *range(2, x.ndim), 1]), [batch * math.prod(sizes), channels])
    coordinates = reversed(wf.unbind(wf.reshape(widened(grid), [batch, points, 1, len(sizes)]), 3))
    axes = [list(_taps(*axis, mode, padding, align_corners)) for axis in zip(coordinates, sizes, strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        row, is_inside = wf.reshape(wf.arange(batch), [batch, 1, 1]), wf.ones([], dtype=wf.bool)
        for (position, _), size in zip(corner, sizes, strict=True):
            fits = (position >= 0) & (position < size)
            row, is_inside = row * size + wf.where(fits, position, 0).to(wf.int64), is_inside & fits
        values = wf.reshape(wf.index_select(pixels, 0, flattened(row)), [batch, points, channels])
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        # In PyTorch a coordinate that is not finite gives NaN in two dimensions, and 0 in three.
        terms.append(wf.where(is_inside, values, 0) * (weight if len(sizes) == 2 else wf.where(is_inside, weight, 0)))
    return wf.reshape(wf.transpose(functools.reduce(operator.add, terms), 1, 2), out.shape)
