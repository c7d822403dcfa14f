"""Pooling. PyTorch makes two dimensions of one."""

from collections.abc import Callable
from typing import Any

import warmfuse as wf
from warmfuse.nn import functional as F
from warmfuse.torch_backend.lowering.table import Op, aten, is_real, lowers


def _max_pools(rank: int, op: Op, pool: Callable[..., Any], adaptive_op: Op, adaptive_pool: Callable[..., Any]) -> None:
    @lowers(op)
    def lower(
        x: wf.Tensor, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil: bool
    ) -> list[wf.Tensor]:
        if any(
            pad > 0 and step > size
            for size, pad, step in zip(x.shape[-rank:], padding * rank, dilation * rank, strict=False)
        ):
            raise ValueError("a window may lie wholly in the padding, where PyTorch's index means nothing")
        return list(pool(x, kernel, stride, padding, dilation, ceil))

    @lowers(adaptive_op)
    def adaptive(x: wf.Tensor, counts: list[int]) -> list[wf.Tensor]:
        return list(adaptive_pool(x, counts))


_max_pools(
    2,
    aten.max_pool2d_with_indices,
    F.max_pool2d_with_indices,
    aten.adaptive_max_pool2d,
    F.adaptive_max_pool2d_with_indices,
)
_max_pools(
    3,
    aten.max_pool3d_with_indices,
    F.max_pool3d_with_indices,
    aten.adaptive_max_pool3d,
    F.adaptive_max_pool3d_with_indices,
)
lowers(aten.avg_pool2d, when=is_real)(F.avg_pool2d)
lowers(aten.avg_pool3d, when=is_real)(F.avg_pool3d)
lowers(aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d, when=is_real)(F.adaptive_avg_pool2d)
lowers(aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d, when=is_real)(F.adaptive_avg_pool3d)
