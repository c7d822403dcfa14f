"""Cuts Dynamo's graph into segments for warmfuse, and the nodes between them, which PyTorch runs as they are."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import compiled_autograd
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from warmfuse.torch_backend.guards import is_transformed, storages
from warmfuse.torch_backend.memory import Cut, Memory, Place, Root, root_of
from warmfuse.torch_backend.outer import Lacking, Outer, Symbolic
from warmfuse.torch_backend.tracer import Tracer, unsupported_kind

#: Calls that change how later ops are traced. A segment ignores these modes when it runs, so they need not end one.
_MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "set_autocast_", "autocast_", "clear_autocast_")
_INFERENCE_MODE = ("_enter_inference_mode", "_exit_inference_mode")
#: Calls that no op can tell the effect of.
_ASIDES = ("_assert_scalar", "_check", "sym_constrain_range", "_log_api_usage_once")
#: Modules whose functions differentiate inside the graph, or transform it: they must see every op.
_TRANSFORMS = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")
_NUMBER = Symbolic | int | float | bool


@dataclasses.dataclass
class Partition:
    #: None if PyTorch must run the whole graph.
    run: Callable[..., Any] | None
    #: What warmfuse lacks, each once.
    left_to_pytorch: list[str]
    #: The inputs that `run` changes, and takes to share memory with no other.
    unshared_inputs: list[int]


@dataclasses.dataclass
class Foreign:
    """Something that only the outer graph can hold."""

    source: Node
    kind: str


def partition(module: GraphModule) -> Partition:
    if transform := _transform_in(module):
        return Partition(None, [f"a graph with {transform}"], [])
    with torch.set_grad_enabled(torch.is_grad_enabled()), enable_python_dispatcher():
        return _Partitioner(module).run()


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _example(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _transform_in(module: GraphModule) -> str | None:
    if is_transformed():
        return "a torch.func transform or forward-mode differentiation around it"
    if compiled_autograd.in_compiled_autograd_region:
        return "the ops of compiled autograd"
    for node in module.graph.nodes:
        owner = getattr(node.target, "__module__", None) or ""
        if owner.startswith(_TRANSFORMS):
            return "a torch.func transform or forward-mode differentiation"
        if node.target in (torch.autograd.grad, torch.autograd.backward, "backward", "register_hook", "retain_grad"):
            return f"a call of {_name(node)}"
    return None


def _watched_examples(module: GraphModule) -> set[int]:
    """The ids of the examples of the tensors that other code gets to see, and could hook or differentiate by."""
    nodes = [
        node
        for node in module.graph.nodes
        if node.op == "placeholder" or any(user.op == "output" or _name(user) == "register_hook" for user in node.users)
    ]
    return {id(leaf) for leaf in tree_leaves(list(map(_example, nodes))) if _needs_grad(leaf)}


def _redefined_examples(module: GraphModule) -> dict[int, str]:
    """By the id of an example, an op that changes its tensor's shape, strides, storage or history in place."""

    def redefines(name: str) -> bool:
        packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.startswith("__") else None
        overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
        return name == "shallow_copy_data_" or any(torch.Tag.inplace_view in each.tags for each in overloads)

    calls = (node for node in module.graph.nodes if node.all_input_nodes and redefines(_name(node).partition(".")[0]))
    return {id(_example(node.all_input_nodes[0])): _name(node) for node in calls}


def _needs_grad(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.requires_grad


class _Partitioner:
    def __init__(self, module: GraphModule) -> None:
        context = TracingContext.get()
        assert context.fake_mode is not None
        self._fake_mode: FakeTensorMode = context.fake_mode
        self._module = module
        self._outer = Outer()
        self._memory = Memory(self._outer, context.traced_code[0].co_name if context.traced_code else "graph")
        self._tracer = Tracer(self._fake_mode, self._outer, self._memory)
        #: The values of the nodes that are still to be used: trees of fake tensors, numbers and `Foreign`s.
        self._live: dict[Node, Any] = {}
        #: The outer graph's twins of the nodes that set modes.
        self._mode_calls: dict[Node, Node] = {}
        self._lacking: dict[str, None] = {}
        self._watched = _watched_examples(module)
        self._inputs: dict[Place, int] = {}
        self._written_inputs: set[int] = set()
        #: Whether two roots may share memory, so that the outer graph must make each write before the next read.
        self._roots_overlap = False
        #: Dynamo's examples show each tensor as it is at the end, so these tell nothing of how it began.
        self._redefined = _redefined_examples(module)
        self._misled_by: str | None = None
        #: Without these calls a tensor has lost no history by the end.
        self._examples_keep_history = not any(
            _name(node) in ("detach_", "requires_grad_") for node in module.graph.nodes
        )

    def run(self) -> Partition:
        nodes = list(self._module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        sources = [self._outer.graph.placeholder(f"input_{index}") for index in range(len(placeholders))]
        for index, (node, source) in enumerate(zip(placeholders, sources, strict=True)):
            self._live[node] = value = self._adopt(_example(node), source)
            if isinstance(value, torch.Tensor):
                self._inputs[self._tracer.place_of(value)] = index
        found = storages([_example(node) for node in placeholders])
        self._roots_overlap = shared_inputs = len(set(found)) < len(found)

        last_user = {used: node for node in nodes for used in node.all_input_nodes}
        for node in nodes:
            if node.op != "placeholder":
                self._live[node] = self._visit(node)
            for each in (*node.all_input_nodes, node):
                if last_user.get(each, each) is node:
                    del self._live[each]
        if self._misled_by:
            return Partition(
                None, [f"a graph with {self._misled_by} on a tensor that PyTorch computes or is given"], []
            )
        unshared = [] if shared_inputs else sorted(self._written_inputs)
        return Partition(self._outer.finish(), list(self._lacking), unshared)

    def _visit(self, node: Node) -> Any:
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self._module)
            example = _example(node)
            if isinstance(value, torch.Tensor) and example is None:
                example = self._fake_mode.from_tensor(value, static_shapes=True)
            return self._adopt(example, self._outer.constant(value))
        if node.op == "output":
            self._close()
            return self._copy(node)
        operands = tree_leaves([self._live[each] for each in node.all_input_nodes])
        if node.op == "call_function" and not any(isinstance(each, torch.Tensor | Foreign) for each in operands):
            if _name(node).startswith(_MODES + _INFERENCE_MODE):
                return self._set_mode(node)
            if _name(node).startswith(_ASIDES):
                return Foreign(self._copy(node), "nothing")
            if _example(node) is None and "example_value" not in node.meta and not node.users:
                return self._run_outside(node)  # It is there for an effect on something other than tensors.
        if node.target == "item":
            # Dynamo passes a float that changes between calls as a tensor, and reads it where it is used.
            (number,) = operands
            return self._run_outside(node, closes=isinstance(number, torch.Tensor) and not self._is_outside(number))
        self._expose_operands(node)
        try:
            return self._trace(node, operands)
        except Lacking as lacking:
            cause, name = str(lacking), _name(node)
            self._lacking[cause if name in cause or "autograd.Function" in cause else f"{cause} (in {name})"] = None
            return self._run_outside(node)

    def _expose_operands(self, node: Node) -> None:
        """PyTorch must see the whole gradient of a tensor that other code has, so that is read from the outer graph."""
        results = [leaf for leaf in tree_leaves(_example(node)) if _needs_grad(leaf)]
        if not results and _name(node) != "setitem":
            return
        for used in node.all_input_nodes:
            example, fake = _example(used), self._live[used]
            if id(example) not in self._watched or not isinstance(fake, torch.Tensor):
                continue
            if any(example is result for result in results) or (not results and used is node.args[0]):
                continue  # It is changed in place, and others see only what it becomes.
            place = self._tracer.place_of(fake)
            if not root_of(place).value.needs_grad:
                continue
            if not self._is_outside(fake):
                self._close()
            if not isinstance(place, Root):
                value = dataclasses.replace(place.value, needs_grad=True)
                self._tracer.bind(fake, self._memory.adopt(value, self._memory.source_of(place)))
                self._roots_overlap = True

    def _set_mode(self, node: Node) -> Any:
        if _name(node) in _INFERENCE_MODE:
            self._close()
        self._mode_calls[node] = self._copy(node)
        return self._evaluate(node)

    def _trace(self, node: Node, operands: list[Any]) -> Any:
        is_checkpoint = node.target is torch.ops.higher_order.tag_activation_checkpoint
        if isinstance(node.target, HigherOrderOperator) and not is_checkpoint:
            custom = _name(node) == "autograd_function_apply"
            raise Lacking("a custom autograd.Function" if custom else _name(node))
        unpacks = node.target is operator.getitem and isinstance(self._live.get(node.args[0]), list | tuple)  # type: ignore[arg-type]
        for operand in operands[1:] if is_checkpoint else operands:
            if isinstance(operand, Foreign) and not unpacks:
                raise Lacking(f"{_name(node)} on {operand.kind}")
        if node.target == "requires_grad_" or node.op == "call_module":
            raise Lacking(_name(node))
        if node.meta.get("unbacked_bindings"):
            return self._trace_by_data(node)

        self._memory.checkpoint = node if is_checkpoint else None
        try:
            result, written = self._attempt(node)
        except Cut:
            self._close()
            try:
                result, written = self._attempt(node)
            except Cut:
                raise Lacking(f"{_name(node)}, which changes a tensor behind the back of autograd,") from None
        self._drop_false_histories(node, result)
        self._written_inputs.update(self._inputs[root] for root in written if root in self._inputs)
        if self._roots_overlap and any(root.source is not None for root in written):
            self._close(result)
        return result

    def _drop_false_histories(self, node: Node, result: Any) -> None:
        """A decomposition may give a history to what has none, such as a batch norm's running statistics."""
        if not self._examples_keep_history:
            return
        for each, value in [(node, result), *((used, self._live[used]) for used in node.all_input_nodes)]:
            for example, fake in zip(tree_leaves(_example(each)), tree_leaves(value), strict=False):
                if isinstance(example, torch.Tensor) and isinstance(fake, torch.Tensor) and not example.requires_grad:
                    place = self._tracer.place_of(fake)
                    if isinstance(place, Root):
                        self._memory.drop_history(place)

    def _attempt(self, node: Node) -> tuple[Any, list[Root]]:
        """Traces a node, and returns its result and what it has changed. A failure changes nothing."""
        mark = self._memory.mark()
        try:
            result = self._tracer.trace(lambda: self._evaluate(node))
            written = self._memory.written_since(mark)
            if result is None and not written:
                raise Lacking(_name(node))
            self._check_result(node, result)
        except Exception as error:
            self._memory.undo(mark)
            if isinstance(error, Lacking | Cut):
                raise
            # Dynamo has run the node already, so it is a decomposition that cannot take these arguments.
            message = str(error).partition("\n")[0]
            raise Lacking(f"{_name(node)} (its decomposition raised {type(error).__name__}: {message})") from error
        return result, written

    def _check_result(self, node: Node, result: Any) -> None:
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                shape = self._tracer.place_of(leaf).value.shape
                if shape is None and not node.meta.get("unbacked_bindings"):
                    raise Lacking(f"{_name(node)}, whose size depends on the data,")
            else:
                self._outer.number(leaf)

    def _trace_by_data(self, node: Node) -> Any:
        """A node whose sizes depend on the data is recorded on every call, so it gets a segment to itself."""
        self._close()
        assert self._fake_mode.shape_env is not None
        with self._fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            result, _ = self._attempt(node)
        self._close(result)
        # Later nodes go by the symbols that Dynamo gave these sizes.
        return self._adopt(_example(node), self._outside(result))

    def _evaluate(self, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._live.__getitem__)
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            assert isinstance(node.args[0], Node)
            return getattr(self._module, str(node.args[0].target))(*args[1:])
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def _run_outside(self, node: Node, closes: bool = True) -> Any:
        if closes:
            self._close()
        source = self._copy(node)
        for used in node.all_input_nodes:
            # The node may write to its operands, and return views of them.
            self._roots_overlap |= not set(storages(_example(node))).isdisjoint(storages(_example(used)))
            for place in self._places(self._live[used]):
                root = root_of(place)
                root.value.needs_grad |= getattr(_example(used), "requires_grad", False)
        return self._adopt(_example(node), source)

    def _copy(self, node: Node) -> Node:
        def source_of(used: Node) -> Any:
            return self._mode_calls[used] if used in self._mode_calls else self._outside(self._live[used])

        args, kwargs = map_arg((node.args, node.kwargs), source_of)
        if node.op == "call_module":
            return self._outer.graph.call_method(
                "__call__", (self._outer.constant(self._module.get_submodule(str(node.target))), *args), kwargs
            )
        return self._outer.graph.create_node(node.op, node.target, args, kwargs)

    def _outside(self, tree: Any) -> Any:
        def source_of(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return self._memory.source_of(self._tracer.place_of(leaf))
            if isinstance(leaf, torch.Size):
                return self._outer.call(torch.Size, [self._outer.number(size) for size in leaf])
            return leaf.source if isinstance(leaf, Foreign) else self._outer.number(leaf)

        if isinstance(tree, tuple) and hasattr(tree, "n_fields"):  # Such as what `max` returns.
            return self._outer.call(type(tree), self._outside(list(tree)))
        return tree_map(source_of, tree)

    def _adopt(self, example: Any, source: Any) -> Any:
        """The value, for tracing, of something that the outer graph has at `source`."""
        if isinstance(example, list | tuple):
            items = [self._adopt(item, self._outer.item(source, index)) for index, item in enumerate(example)]
            return type(example)(*items) if hasattr(example, "_fields") else type(example)(items)
        if isinstance(example, _NUMBER):
            self._outer.define(example, lambda: source)
            return example
        if not isinstance(example, torch.Tensor):
            return Foreign(source, "an object that is not a tensor")
        self._misled_by = self._misled_by or self._redefined.get(id(example))
        with contextlib.suppress(RuntimeError):  # Nested tensors may have no sizes.
            for dim, size in enumerate(example.shape):
                self._outer.define(size, lambda dim=dim: self._outer.graph.call_method("size", (source, dim)))  # type: ignore[misc]
        if kind := unsupported_kind(example):
            return Foreign(source, kind)
        with self._fake_mode:
            fake = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="cpu")
        value = self._tracer.value_like(fake)
        if value.shape is None:
            return Foreign(source, "a tensor whose size depends on the data")
        value.needs_grad = example.requires_grad
        self._tracer.bind(fake, self._memory.adopt(value, source))
        return fake

    def _places(self, tree: Any) -> list[Place]:
        return [self._tracer.place_of(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    def _is_outside(self, tensor: torch.Tensor) -> bool:
        root = root_of(self._tracer.place_of(tensor))
        return root.source is not None and root not in self._memory.written_since(0)

    def _close(self, result: Any = None) -> None:
        self._memory.close(self._places([list(self._live.values()), result]))
