"""What a compiled graph takes for granted, and Dynamo does not guard on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

if torch.__version__ < "2.8":
    raise ImportError(f"warmfuse's back end needs PyTorch 2.8 or later, and this is {torch.__version__}")

Report = Callable[[Sequence[str]], None]


def flat(tree: Any) -> list[Any]:
    """The leaves of nested lists, tuples and dicts. PyTorch's `tree_leaves` takes several times as long."""
    if not isinstance(tree, (list, tuple, dict)):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in flat(item)]


def tensors_in(tree: Any) -> list[Any]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in flat(tree) if isinstance(leaf, torch.Tensor)]


def storages(values: Any) -> list[int]:
    """An identity for the storage of each strided tensor, real or fake, in a tree of values."""
    return [tensor.untyped_storage()._cdata for tensor in tensors_in(values) if torch._C._has_storage(tensor)]


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _obstacle(inputs: Sequence[Any], unshared: Sequence[int]) -> str | None:
    if is_transformed():
        return "a call under a torch.func transform or forward-mode differentiation"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a call while PyTorch captures a CUDA graph"
    if unshared:
        found = storages(inputs)
        if len(set(found)) < len(found) and any(
            found.count(own) > 1 for own in storages([inputs[i] for i in unshared])
        ):
            return "a call that changes an input whose memory another shares, as none did when it was compiled"
    return None


def guarded(
    compiled: Callable[..., Any], original: Callable[..., Any], unshared: Sequence[int], report: Report
) -> Callable[..., Any]:
    """Runs `compiled` if it can, else `original`. The inputs at the positions `unshared` need their own storages."""
    reported: set[str] = set()

    def run(*inputs: Any) -> Any:
        obstacle = _obstacle(inputs, unshared)
        if obstacle is None:
            return compiled(*inputs)
        if obstacle not in reported:
            report([obstacle])
            reported.add(obstacle)
        return original(*inputs)

    return run
