"""`warmfuse.checkpoint` with PyTorch's arguments."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _core
from .._trees import map_leaves, tensors_of, with_tensors

__all__ = ["checkpoint", "checkpoint_sequential"]

_PLACE = object()


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """Calls `function` without saving its intermediate values. The options say how PyTorch does so, and change nothing.

    Only its ops run again in the backward pass, with the same random numbers: not its Python, and not its writes.
    """
    if "context_fn" in kwargs:
        raise TypeError("checkpoint: has no context_fn; the compiler chooses what is computed again")
    returned = []

    def run() -> list[_core.Tensor]:
        result = function(*args, **kwargs)
        found = tensors_of(result)
        returned.append(with_tensors(result, [_PLACE] * len(found)))
        return found

    fresh = iter(_core.checkpoint(run))
    return map_leaves(lambda leaf: next(fresh) if leaf is _PLACE else leaf, returned.pop())


def _in_turn(functions: Sequence[Callable[[Any], Any]], input: Any) -> Any:
    return functools.reduce(lambda value, function: function(value), functions, input)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Runs them in `segments` parts, of which all but the last are checkpoints."""
    listed = list(functions)
    if not 1 <= segments <= len(listed):
        raise ValueError(f"checkpoint_sequential: cannot cut {len(listed)} functions into {segments} segments")
    size = len(listed) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(_in_turn, listed[start : start + size], input, **kwargs)
    return _in_turn(listed[size * (segments - 1) :], input)
