"""Ops that move the pixels of images, or read between them."""

import math
from typing import Any

import torch

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import Op, Out, aten, is_real, lowers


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
