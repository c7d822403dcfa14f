"""What Dynamo's graph, and the fake tensors that it ran on, tell of a call in eager mode."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Interpreter, Node

from warmfuse._trees import leaves_of
from warmfuse.torch_backend.trees import storages, tensors_in

#: They return what their op does. Other functions in Python, such as `huber_loss`, may go on from it.
_THIN_WRAPPERS = {"cross_entropy", "dropout", "embedding", "layer_norm", "relu", "rms_norm", "silu"}
_OP_NAMES = {"truediv": "div", "cross_entropy": "cross_entropy_loss"}


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def owner_of(node: Node) -> str:
    return getattr(node.target, "__module__", None) or ""


def example_of(node: Node) -> Any:
    meta = node.meta
    return meta["example_value"] if "example_value" in meta else meta.get("val")


def needs_grad(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.requires_grad


def is_checkpoint(node: Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def reads_only_first(node: Node) -> bool:
    """Whether the graph takes nothing but the first of a node's results."""
    return {user.args[1] if user.target is operator.getitem else None for user in node.users} == {0}


def sole_op(node: Node) -> str | None:
    """The name of the ATen op whose result is the node's, provided that it is the first op that the node runs."""
    is_thin = owner_of(node) == "torch.nn.functional" and name_of(node) in _THIN_WRAPPERS
    is_pytorchs = node.op == "call_method" or inspect.isbuiltin(node.target) or is_thin
    example = example_of(node)
    if not is_pytorchs or type(example) is not FakeTensor or example.constant is not None:
        return None
    return None if node.meta.get("unbacked_bindings") else _OP_NAMES.get(name_of(node), name_of(node))


def complete(module: GraphModule) -> None:
    """Before PyTorch 2.10, Dynamo may leave out `x[i] = y`, and so `x`'s history. This runs the graph again."""
    nodes = module.graph.nodes
    assigned = (used for node in nodes if node.target is operator.setitem for used in node.all_input_nodes[1:])
    tracked = next(filter(needs_grad, map(example_of, assigned)), None)
    if torch.__version__ >= "2.10" or tracked is None:
        return
    interpreter = Interpreter(module, garbage_collect_values=False)
    with (
        tracked.fake_mode,
        torch.set_grad_enabled(torch.is_grad_enabled()),
        _disable_saved_tensors_hooks_during_tracing(),
    ):
        interpreter.run(*(example_of(node) for node in nodes if node.op == "placeholder"))
    for node in nodes:
        if example_of(node) is not None:
            node.meta["example_value"] = interpreter.env[node]


def lack_histories(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether an input needs a gradient although its example does not."""
    placeholders = (node for node in module.graph.nodes if node.op == "placeholder")
    return any(
        needs_grad(given) > needs_grad(example_of(node)) for node, given in zip(placeholders, inputs, strict=True)
    )


def watched(module: GraphModule) -> set[int]:
    """The ids of the examples of the tensors that other code gets to see, and could hook or differentiate by."""
    return {id(leaf) for leaf in leaves_of(list(map(example_of, _ends(module)))) if needs_grad(leaf)}


def redefined(module: GraphModule) -> dict[int, str]:
    """By the id of an example, an op that changes its tensor's shape, strides, storage or history in place."""

    @functools.cache
    def redefines(name: str) -> bool:
        packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.startswith("__") else None
        overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
        return name == "shallow_copy_data_" or any(torch.Tag.inplace_view in each.tags for each in overloads)

    calls = (node for node in module.graph.nodes if node.all_input_nodes and redefines(name_of(node).partition(".")[0]))
    return {id(example_of(node.all_input_nodes[0])): name_of(node) for node in calls}


def losing_history(module: GraphModule) -> set[int]:
    """The ids of the examples that may have had a history, although they have none at the end."""
    calls = (node for node in module.graph.nodes if name_of(node) in ("detach_", "requires_grad_"))
    return {id(example_of(node.all_input_nodes[0])) for node in calls}


def read_by_backward(module: GraphModule) -> set[int]:
    """The storages of the examples that eager mode's backward pass would read."""
    saved: list[Any] = []
    stack = [leaf.grad_fn for leaf in leaves_of(list(map(example_of, _ends(module)))) if needs_grad(leaf)]
    seen = {None}
    while stack:
        function = stack.pop()
        if function in seen:
            continue
        seen.add(function)
        stack += [following for following, _ in function.next_functions]
        for name in _saved_names(function.__class__):
            # If it has been changed since, eager mode cannot read it either. A fake tensor is slow to unpack as one.
            with contextlib.suppress(RuntimeError), torch._C._DisableTorchDispatch():
                saved.append(getattr(function, name))
    # The examples ran a checkpoint as any other code, but it keeps its arguments in place of its results.
    checkpoints = [
        node
        for node in module.graph.nodes
        if is_checkpoint(node) and any(map(needs_grad, tensors_in(example_of(node))))
    ]
    results = storages(list(map(example_of, checkpoints)))
    arguments = storages([example_of(used) for node in checkpoints for used in node.all_input_nodes])
    return set(storages(saved)).difference(results).union(arguments)


def last_writers(module: GraphModule) -> dict[int, Node]:
    """By the storage of an example, the last node that may change it."""
    found = {}
    changed = {
        node: [each for each in tensors_in(example_of(node)) if not each.is_inference() and each._version > 0]
        for node in module.graph.nodes
    }
    for node in module.graph.nodes:
        if node.target is operator.setitem:  # Dynamo may not have run it.
            found.update(dict.fromkeys(storages(example_of(node.all_input_nodes[0])), node))
            continue
        for operand in (each for used in node.all_input_nodes for each in changed[used]):
            returned = (
                any(each is operand for each in leaves_of(example_of(node))) and node.target is not operator.getitem
            )
            silent = node.op != "output" and example_of(node) is None
            if returned or silent or getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                found.update(dict.fromkeys(storages(operand), node))
    return found


def _ends(module: GraphModule) -> list[Node]:
    """The inputs and the outputs."""
    return [
        node
        for node in module.graph.nodes
        if node.op == "placeholder" or any(user.op == "output" for user in node.users)
    ]


@functools.lru_cache(maxsize=256)
def _saved_names(kind: Any) -> list[str]:
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return ["saved_tensors"]
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
