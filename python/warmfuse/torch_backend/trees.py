"""PyTorch's tensors in nested lists, tuples and dicts. Its own `tree_leaves` takes several times as long."""

from typing import Any

import torch

from warmfuse._trees import leaves_of


def tensors_in(tree: Any) -> list[Any]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def storages(values: Any) -> list[int]:
    """An identity for the storage of each strided tensor, real or fake, in a tree of values."""
    return [tensor.untyped_storage()._cdata for tensor in tensors_in(values) if torch._C._has_storage(tensor)]
