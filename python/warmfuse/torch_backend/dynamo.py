"""What the back end changes in Dynamo's tracing, and learns of it. For any other back end, Dynamo stays as it is."""

import functools
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.utils import get_metrics_context
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from warmfuse._core import torch_bridge as native
from warmfuse.torch_backend.lowering.recurrent import MODES, by_first_step

_log = logging.getLogger(__package__)
_WORD = re.compile(r"[^\s.,'\"()\[\]]+")


def function_name() -> str:
    traced = TracingContext.get().traced_code
    return traced[0].co_name if traced else "graph"


def module_of(node: Node) -> str:
    """The path of the innermost module that a node is in, as `named_modules` has it."""
    sources = tuple(source for source, _ in node.meta.get("nn_module_stack", {}).values())
    return _path_of(sources) if sources else ""


@functools.lru_cache(maxsize=1024)
def _path_of(sources: tuple[str, ...]) -> str:
    """From expressions such as `L['self']._modules['blocks'][0].up`. Only those of the first's variable count."""
    paths = [[word for word in _WORD.findall(each) if word not in ("_modules", "getattr")] for each in sources]
    variable = paths[0][: 3 if paths[0][1:2] == ["args"] else 2]
    return ".".join(next(path for path in reversed(paths) if path[: len(variable)] == variable)[len(variable) :])


def note_compilation(graph: GraphModule) -> None:
    """Says in the trace and the log why Dynamo has compiled `graph`, and why the graph ends where it does."""
    context = get_metrics_context()
    if not context.in_progress():
        return
    guard = context._metrics.get("recompile_reason")
    # A guard that has failed comes between a number and a comment.
    reason = "Dynamo recompiles: " + _first_line(guard).split(": ", 1)[-1].split("  #")[0].strip() if guard else ""
    reason = reason or "Dynamo compiles"
    end = getattr(graph, "compile_subgraph_reason", None)
    if end is not None and end.graph_break:
        place = "".join(f" at {Path(each.filename).name}:{each.lineno}" for each in end.user_stack[-1:])
        reason += f"; the graph breaks{place}: {_first_line(end.reason)}"
    native.note_compilation(function_name(), reason, (time.time_ns() - context._start_time_ns) / 1e6)


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _traces_for_warmfuse() -> bool:
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is None:
        return False
    backend = translator.output.compiler_fn
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # DistributedDataParallel's.
    return getattr(backend, "__name__", None) in ("warmfuse", "warmfuse_strict")


def trace_recurrent_layers() -> None:
    """Dynamo refuses `nn.LSTM` and its kin, unless a setting that all back ends share has it trace each time step."""
    wrap_module = VariableBuilder.wrap_module
    reported = WeakIdKeyDictionary()

    @functools.wraps(wrap_module)
    def wrap(builder: VariableBuilder, module: torch.nn.Module) -> Any:
        if not (isinstance(module, torch.nn.RNNBase) and _traces_for_warmfuse()):
            return wrap_module(builder, module)
        if obstacle := _obstacle_to_layers(builder.tx.output.local_scope):
            if obstacle not in reported.setdefault(module, set()):
                _log.warning("warmfuse: %s %s runs in PyTorch", type(module).__name__, obstacle)
                reported[module].add(obstacle)
            return wrap_module(builder, module)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap_module(builder, module)

    VariableBuilder.wrap_module = wrap  # type: ignore[method-assign, assignment]
    for op in MODES:
        for key, kernel in op.py_kernels.items():
            op.py_kernels[key] = functools.partial(_fake_layers, kernel)
        op._dispatch_cache.clear()


def _is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)


def _obstacle_to_layers(variables: dict[str, Any]) -> str | None:
    """Packing a sequence ends a graph, so the next one finds it among its variables."""
    seen: dict[int, Any] = {}

    def ends_search(value: Any) -> bool:
        is_known = id(value) in seen  # A container may hold itself.
        seen[id(value)] = value
        return is_known or _is_packed(value)

    if any(map(_is_packed, tree_leaves(list(variables.values()), is_leaf=ends_search))):
        return "on a PackedSequence"
    return "under autocast" if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) else None


def _fake_layers(kernel: Callable[..., Any], *args: Any) -> Any:
    return by_first_step(kernel, *args) if _traces_for_warmfuse() else kernel(*args)
