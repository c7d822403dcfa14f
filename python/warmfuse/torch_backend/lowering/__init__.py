"""What each ATen op is in warmfuse. An op without a lowering is taken apart by PyTorch's decompositions."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from warmfuse.torch_backend.lowering import creation, elementwise, indexing, network, reduction, views  # noqa: F401
from warmfuse.torch_backend.lowering.table import DECOMPOSITIONS, DTYPES, Lowering, Out, aten, find
from warmfuse.torch_backend.lowering.views import RESHAPE, put_back

__all__ = [
    "DECOMPOSITIONS",
    "DTYPES",
    "QUERIES",
    "RESHAPE",
    "Lowering",
    "Out",
    "find",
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

#: Their decompositions have another derivative than the op's own, or hold only for a back end that checks no divisor.
_NOT_DECOMPOSED = ("max_unpool", "grid_sampler", "_scaled_dot_product", "tril_indices", "triu_indices")


def pytorch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    name = op.overloadpacket.__name__
    return None if name.startswith(_NOT_DECOMPOSED) or "_backward" in name else decomposition_table.get(op)
