"""Ops that move the pixels of images, or read between them."""

import math
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import Out, aten, is_real, lowers


def _interpolates(ops: torch._ops.OpOverloadPacket, mode: str, antialias: bool = False) -> None:
    """PyTorch's decompositions of these do not sample where its kernels do, at some scale factors."""
    is_nearest = mode.startswith("nearest")

    def options(size: list[int] | None, *rest: Any) -> tuple[bool | None, list[float | None]]:
        """`align_corners` and the scale factors, which one overload takes as a list and the other one by one."""
        scales = rest if is_nearest else rest[1:]
        return None if is_nearest else rest[0], list(scales[0] if size is None else scales)

    def is_served(x: torch.Tensor, size: list[int] | None, *rest: Any) -> bool:
        """The factors must give the size, as they do when `interpolate` calls the op."""
        if not (is_nearest or is_real(x)):
            return False
        scales = options(size, *rest)[1]
        if size is None or not any(scales):
            return True
        axes = zip(x.shape[2:], size, scales, strict=True)
        return all(scale and math.floor(old * scale) == new for old, new, scale in axes)

    @lowers(ops.default, *([] if antialias else [ops.vec]), when=is_served, slow=antialias)
    def lower(x: wf.Tensor, size: list[int] | None, *rest: Any, out: Out) -> wf.Tensor:
        align_corners, scales = options(size, *rest)
        factors = [scale for scale in scales if scale] or None
        return F.interpolate(x.to(out.dtype), None if factors else size, factors, mode, align_corners, None, antialias)


for _axes, _mode in enumerate(("linear", "bilinear", "trilinear"), 1):
    _interpolates(getattr(aten, f"upsample_nearest{_axes}d"), "nearest")
    _interpolates(getattr(aten, f"_upsample_nearest_exact{_axes}d"), "nearest-exact")
    _interpolates(getattr(aten, f"upsample_{_mode}{_axes}d"), _mode)
_interpolates(aten.upsample_bicubic2d, "bicubic")
_interpolates(aten._upsample_bilinear2d_aa, "bilinear", antialias=True)
_interpolates(aten._upsample_bicubic2d_aa, "bicubic", antialias=True)


@lowers(
    aten.grid_sampler,
    aten.grid_sampler_2d,
    aten.grid_sampler_3d,
    when=lambda x, grid, *_: x.dtype == grid.dtype,
    slow=True,
)
def _grid_sample(x: wf.Tensor, grid: wf.Tensor, mode: int, padding: int, align_corners: bool) -> wf.Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


@lowers(aten.max_unpool2d, aten.max_unpool3d, slow=True)
def _max_unpool(x: wf.Tensor, indices: wf.Tensor, sizes: list[int], *_: Any, out: Out) -> wf.Tensor:
    blank = wf.zeros([*out.shape[: -len(sizes)], math.prod(sizes)], dtype=x.dtype)
    return wf.reshape(wf.scatter(blank, -1, indices.flatten(-len(sizes)), x.flatten(-len(sizes))), out.shape)
