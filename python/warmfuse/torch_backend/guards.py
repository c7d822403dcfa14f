"""What a compiled graph takes for granted, and Dynamo does not guard on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from warmfuse.torch_backend.trees import storages

if torch.__version__ < "2.8":
    raise ImportError(f"warmfuse's back end needs PyTorch 2.8 or later, and this is {torch.__version__}")

Report = Callable[[Sequence[str]], None]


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
