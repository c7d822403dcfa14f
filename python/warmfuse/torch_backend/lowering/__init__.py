"""What each ATen op is in warmfuse. An op without a lowering is taken apart by PyTorch's decompositions."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from warmfuse.torch_backend.lowering import (  # noqa: F401
    activation,
    convolution,
    creation,
    draws,
    elementwise,
    indexing,
    losses,
    network,
    pooling,
    recurrent,
    reduction,
    sampling,
    statistics,
    views,
)
from warmfuse.torch_backend.lowering.foreach import one_by_one
from warmfuse.torch_backend.lowering.table import (
    DECOMPOSITIONS,
    DTYPES,
    Lowering,
    Out,
    arguments,
    aten,
    find,
    is_under_autocast,
)
from warmfuse.torch_backend.lowering.views import RESHAPE, put_back

__all__ = [
    "DTYPES",
    "QUERIES",
    "RESHAPE",
    "Lowering",
    "Out",
    "arguments",
    "find",
    "has_checked_gradient",
    "is_under_autocast",
    "own_decomposition",
    "put_back",
    "pytorch_decomposition",
]

#: Ops that only look at a tensor's metadata.
QUERIES = {
    torch.ops.prim.device.default,
    torch.ops.prim.layout.default,
    aten._assert_tensor_metadata.default,
    aten.is_same_size.default,
    aten.sym_numel.default,
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
}

#: Their decompositions have other values than the op at its edges, or hold only for a back end that checks no divisor.
_NOT_DECOMPOSED = ("grid_sampler", "_scaled_dot_product", "multilabel_margin")

#: A decomposition promises only the op's values. The tests hold these to its gradient too, at ties, bounds and NaN.
CHECKED_GRADIENTS = """
    _adaptive_avg_pool2d _batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit_no_training
    _unsafe_masked_index _unsafe_masked_index_put_accumulate addcdiv addcmul addr affine_grid_generator alias_copy
    aminmax block_diag channel_shuffle col2im deg2rad diag_embed diagonal_copy dist expand_copy frac glu hardshrink
    im2col ldexp linalg_cross logaddexp logaddexp2 mish mvlgamma nan_to_num nansum narrow_copy native_layer_norm norm
    permute_copy pixel_shuffle pixel_unshuffle rad2deg reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d rot90 round soft_margin_loss split
    split_with_sizes_copy squeeze_copy stack t_copy threshold trace transpose_copy unbind_copy unfold_copy
    unsqueeze_copy vdot view_copy
"""


def own_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return DECOMPOSITIONS.get(op) or one_by_one(op)


def pytorch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    name = op.overloadpacket.__name__
    return None if name.startswith(_NOT_DECOMPOSED) or "_backward" in name else decomposition_table.get(op)


def has_checked_gradient(op: OpOverload) -> bool:
    """Prims come from other decompositions, and stand for ops of ATen's."""
    return op.namespace == "prims" or op.overloadpacket.__name__ in CHECKED_GRADIENTS.split()
