"""The rarer functions on images, each made of other ops."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._core import DType, Error, Tensor, ops
from .._core import functional as native
from .._creation import arange, linspace, ones, ones_like, zeros
from .._dlpack import adopt

__all__ = [
    "affine_grid",
    "channel_shuffle",
    "grid_sample",
    "local_response_norm",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "upsample",
    "upsample_bilinear",
    "upsample_nearest",
]

Sizes = int | Sequence[int]

upsample = native.interpolate
upsample_nearest = functools.partial(native.interpolate, mode="nearest")
upsample_bilinear = functools.partial(native.interpolate, mode="bilinear", align_corners=True)


def _per_axis(op: str, sizes: Sizes, axes: int) -> tuple[int, ...]:
    each = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * axes
    if len(each) != axes:
        raise Error(f"{op}: {sizes} must be one size, or {axes}")
    return each


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Takes the channels from each of `groups` in turn."""
    if input.ndim < 3 or groups < 1 or input.size(1) % groups:
        raise Error(f"channel_shuffle: {list(input.shape)} is not a batch of images with channels in {groups} groups")
    return input.unflatten(1, (groups, input.size(1) // groups)).transpose(1, 2).clone().flatten(1, 2)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divides by a power of the mean square over `size` neighbouring channels."""
    if input.ndim < 3 or size < 1:
        raise Error(f"local_response_norm: needs at least 3 dimensions and a size of 1, got {input.ndim} and {size}")
    squares = native.pad(input * input, [0, 0] * (input.ndim - 2) + [size // 2, (size - 1) // 2])
    total: Tensor = functools.reduce(operator.add, (squares.narrow(1, i, input.size(1)) for i in range(size)))
    return input / (total * (alpha / size) + k) ** beta


def _named(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    return function


def _lp_pool(axes: int) -> Callable[..., Tensor]:
    name = f"lp_pool{axes}d"

    def pool(
        input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
    ) -> Any:
        """The `norm_type`-th root of the sum of such powers in each window."""
        if norm_type == 0:
            raise Error(f"{name}: norm_type must not be 0")
        if math.isinf(norm_type):
            sign, greatest = (1 if norm_type > 0 else -1), getattr(native, f"max_pool{axes}d")
            return sign * greatest(sign * input.abs(), kernel_size, stride, ceil_mode=ceil_mode)
        mean = getattr(native, f"avg_pool{axes}d")(input**norm_type, kernel_size, stride, ceil_mode=ceil_mode)
        # The root is infinitely steep at 0, where PyTorch gives no gradient.
        return (ops.where(mean != 0, mean, 0) * math.prod(_per_axis(name, kernel_size, axes))) ** (1 / norm_type)

    return _named(name, pool)


lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool, (1, 2, 3))


def _max_unpool(axes: int) -> Callable[..., Tensor]:
    name = f"max_unpool{axes}d"

    def unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Puts each value back where max pooling found it, among zeros."""
        if input.ndim not in (axes + 1, axes + 2) or indices.shape != input.shape:
            raise Error(f"{name}: {list(input.shape)} and {list(indices.shape)} are not images and their indices")
        windows, steps, margins = (
            _per_axis(name, each, axes) for each in (kernel_size, stride or kernel_size, padding)
        )
        geometry = zip(input.shape[-axes:], windows, steps, margins, strict=True)
        usual = [(count - 1) * step + window - 2 * margin for count, window, step, margin in geometry]
        sizes = usual if output_size is None else _per_axis(name, tuple(output_size)[-axes:], axes)
        if any(abs(size - own) >= step for size, own, step in zip(sizes, usual, steps, strict=True)):
            raise Error(f"{name}: output_size {list(sizes)} must be less than a stride from {usual}")
        leading = input.shape[:-axes]
        blank = zeros(*leading, math.prod(sizes), dtype=input.dtype, device=input.device)
        return blank.scatter(-1, indices.flatten(-axes), input.flatten(-axes)).view(*leading, *sizes)

    return _named(name, unpool)


max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, (1, 2, 3))


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` maps images of `size` by the matrices `theta`."""
    sizes = tuple(size)[2:]
    if len(sizes) not in (2, 3) or theta.shape != (size[0], len(sizes), len(sizes) + 1) or min(size) < 1:
        raise Error(f"affine_grid: {list(theta.shape)} are not the matrices for images of {list(size)}")
    columns = [ones(sizes, dtype=theta.dtype, device=theta.device)]
    for axis, count in enumerate(sizes):
        end = (count - 1) / max(count - 1 if align_corners else count, 1)
        line = linspace(-end, end, count, dtype=theta.dtype, device=theta.device)
        columns.insert(0, line.view(count, *[1] * (len(sizes) - 1 - axis)).expand(sizes))
    return (ops.stack(columns, -1).flatten(0, -2) @ theta.mT).unflatten(1, sizes)


def _brought_inside(position: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    """A position on the border gets no gradient, and NaN goes to 0."""
    if padding_mode == "zeros":
        return position
    edge, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span > 0:
        phase = (position - edge).abs().remainder(2 * span)
        position = ops.where(phase < span, phase, 2 * span - phase) + edge
    return ops.where(position > 0, ops.where(position < size - 1, position, size - 1), 0)


def _cubic_weight(distance: Tensor, is_near: bool) -> Tensor:
    """Keys's kernel with a = -3/4, for a distance of up to 1, or from 1 to 2."""
    if is_near:
        return (1.25 * distance - 2.25) * distance * distance + 1
    return ((3.75 - 0.75 * distance) * distance - 6) * distance + 3


def _taps(
    coordinate: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Along one axis, each pixel that counts towards a coordinate in [-1, 1], with its weight."""
    position = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    if mode != "bicubic":
        position = _brought_inside(position, size, padding_mode, align_corners)
    if mode == "nearest":  # The grid gets a gradient of zeros.
        yield position.detach().round(), ops.where(ones_like(position, dtype=DType.bool), 1, position)
        return
    below = position.detach().floor()
    past = position - below
    if mode == "bilinear":
        yield from ((below, 1 - past), (below + 1, past))
        return
    for step in range(-1, 3):
        weight = _cubic_weight(past - step if step <= 0 else step - past, step in (0, 1))
        yield _brought_inside(below + step, size, padding_mode, align_corners), weight


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Reads images or volumes between their pixels, at the points of `grid`: (x, y) or (x, y, z), from -1 to 1."""
    input, grid = adopt(input), adopt(grid)
    if (
        input.ndim not in (4, 5)
        or grid.ndim != input.ndim
        or grid.shape[:: grid.ndim - 1] != (len(input), grid.ndim - 2)
    ):
        raise Error(f"grid_sample: {list(grid.shape)} is not a grid for the images or volumes {list(input.shape)}")
    batch, channels, *sizes = input.shape
    if mode not in ("bilinear", "nearest", "bicubic")[: 5 - len(sizes)]:
        raise Error(f'grid_sample: mode is "{mode}", and must be "bilinear", "nearest" or, for images, "bicubic"')
    if padding_mode not in ("zeros", "border", "reflection"):
        raise Error(f'grid_sample: padding_mode is "{padding_mode}", and must be "zeros", "border" or "reflection"')
    if 0 in sizes or not (input.is_floating_point() and grid.is_floating_point()):
        raise Error(f"grid_sample: needs floating-point tensors and some pixels, got {input.dtype}{list(input.shape)}")
    dtype = ops.promote_types(ops.promote_types(input.dtype, grid.dtype), DType.float32)
    points = math.prod(grid.shape[1:-1])
    # Each tap reads a row that holds all channels of a pixel.
    pixels = input.to(dtype).permute(0, *range(2, input.ndim), 1).reshape(batch * math.prod(sizes), channels)
    coordinates = reversed(grid.to(dtype).reshape(batch, points, 1, len(sizes)).unbind(3))
    axes = [
        list(_taps(*axis, mode, padding_mode, bool(align_corners))) for axis in zip(coordinates, sizes, strict=True)
    ]
    terms = []
    for corner in itertools.product(*axes):
        row, fits = arange(batch, device=input.device).view(batch, 1, 1), []
        for (position, _), size in zip(corner, sizes, strict=True):
            fits.append((position >= 0) & (position < size))
            row = row * size + ops.where(fits[-1], position, 0).long()
        is_inside = functools.reduce(operator.and_, fits)
        values = pixels.index_select(0, row.flatten()).view(batch, points, channels)
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        # In PyTorch a coordinate that is not finite gives NaN in two dimensions, and 0 in three.
        terms.append(ops.where(is_inside, values, 0) * (weight if len(sizes) == 2 else ops.where(is_inside, weight, 0)))
    total: Tensor = functools.reduce(operator.add, terms)
    return total.transpose(1, 2).reshape(batch, channels, *grid.shape[1:-1]).to(input.dtype)
