"""The back ends of `torch.compile`, which finds them by name.

`partition` walks Dynamo's graph, and `tracer` turns each stretch that warmfuse can run into a functional `segment`.
`lowering` says what each op is in warmfuse, and `bridge` makes a segment one node of PyTorch's autograd graph.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from warmfuse._profiler import trace_span
from warmfuse.torch_backend import dynamo
from warmfuse.torch_backend.guards import Report, guarded
from warmfuse.torch_backend.partition import partition

__all__ = ["UnsupportedError", "warmfuse", "warmfuse_strict"]

_log = logging.getLogger(__name__)
dynamo.trace_recurrent_layers()


class UnsupportedError(NotImplementedError):
    """Under `warmfuse_strict`, a part of the function would have to run in PyTorch."""


def warmfuse(graph: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compiles `graph`. What warmfuse lacks, or is much slower at, runs in PyTorch, and is logged once."""

    def report(causes: Sequence[str]) -> None:
        for cause in causes:
            _log.warning("warmfuse: %s runs in PyTorch", cause)

    return _compile(graph, example_inputs, settings, report, strict=False)


def warmfuse_strict(graph: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compiles `graph`, or raises `UnsupportedError` if warmfuse lacks any of it."""

    def report(causes: Sequence[str]) -> None:
        raise UnsupportedError(f'warmfuse cannot run {"; ".join(causes)}. backend="warmfuse" leaves that to PyTorch')

    return _compile(graph, example_inputs, settings, report, strict=True)


def _compile(
    graph: GraphModule, inputs: Sequence[Any], settings: dict[str, Any], report: Report, strict: bool
) -> Callable[..., Any]:
    for name in settings:
        warnings.warn(f"warmfuse ignores the `{name}` of torch.compile", stacklevel=1)
    with trace_span("take Dynamo's graph apart"):
        result = partition(graph, inputs, report, strict)
    dynamo.note_compilation(graph)
    if result.left_to_pytorch:
        report(result.left_to_pytorch)
    if result.run is None:
        return graph.forward
    return guarded(result.run, graph.forward, result.unshared_inputs, report)
