"""Cuts Dynamo's graph into segments for warmfuse, and the nodes between them, which PyTorch runs as they are."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import compiled_autograd
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map

from warmfuse._trees import leaves_of
from warmfuse.torch_backend import dynamo, examples
from warmfuse.torch_backend.examples import example_of, is_checkpoint, name_of, needs_grad
from warmfuse.torch_backend.guards import Report, is_transformed
from warmfuse.torch_backend.memory import Cut, Memory, Place, Root, View, ancestry, bypass_parents, root_of
from warmfuse.torch_backend.outer import Lacking, Outer, Symbolic, summary
from warmfuse.torch_backend.tracer import Tracer, unsupported_kind
from warmfuse.torch_backend.trees import storages, tensors_in

#: Calls that change how later ops are traced. A segment ignores these modes when it runs, so they need not end one.
_MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "set_autocast_", "autocast_", "clear_autocast_")
_INFERENCE_MODE = ("_enter_inference_mode", "_exit_inference_mode")
#: Dynamo puts it around each `requires_grad_`, whether or not there is a transform.
_ALLOW_REQUIRES_GRAD = "set_inplace_requires_grad_allowed"
#: Calls that no op can tell the effect of.
_ASIDES = ("_assert_scalar", "_check", "sym_constrain_range", "_log_api_usage_once", _ALLOW_REQUIRES_GRAD)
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


def partition(module: GraphModule, inputs: Sequence[Any], report: Report, strict: bool) -> Partition:
    """`report` hears of what turns out to be lacking only when a call is recorded.

    Unless it is `strict`, it also leaves to PyTorch the ops that are much faster there.
    """
    if transform := _transform_in(module):
        return Partition(None, [f"a graph with {transform}"], [])
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), enable_python_dispatcher():
            return _Partitioner(module, report, strict).run(inputs)
    except Exception as error:
        return Partition(None, [f"a graph that it cannot take apart ({summary(error)})"], [])


def _transform_in(module: GraphModule) -> str | None:
    if is_transformed():
        return "a torch.func transform or forward-mode differentiation around it"
    if compiled_autograd.in_compiled_autograd_region:
        return "the ops of compiled autograd"
    for node in module.graph.nodes:
        if examples.owner_of(node).startswith(_TRANSFORMS) and name_of(node) != _ALLOW_REQUIRES_GRAD:
            return "a torch.func transform or forward-mode differentiation"
        if node.target in (torch.autograd.grad, torch.autograd.backward, "backward", "register_hook", "retain_grad"):
            return f"a call of {name_of(node)}"
    return None


class _Partitioner:
    def __init__(self, module: GraphModule, report: Report, strict: bool) -> None:
        context = TracingContext.get()
        assert context.fake_mode is not None
        self._fake_mode: FakeTensorMode = context.fake_mode
        self._module = module
        examples.complete(module)
        self._outer = Outer()
        self._memory = Memory(self._outer, dynamo.function_name(), report)
        self._tracer = Tracer(self._fake_mode, self._outer, self._memory, strict)
        #: The values of the nodes that are still to be used: trees of fake tensors, numbers and `Foreign`s.
        self._live: dict[Node, Any] = {}
        #: The outer graph's twins of the nodes that set modes.
        self._mode_calls: dict[Node, Node] = {}
        self._lacking: dict[str, None] = {}
        self._watched = examples.watched(module)
        self._watched_places: set[Place] = set()
        self._read_by_backward = examples.read_by_backward(module)
        self._last_writers = examples.last_writers(module)
        #: The nodes that are being visited, or have been.
        self._reached: set[Node] = set()
        self._inputs: dict[Place, int] = {}
        self._written_inputs: set[int] = set()
        #: Dynamo's examples show each tensor as it is at the end, so these tell nothing of how it began.
        self._redefined = examples.redefined(module)
        self._misled_by: str | None = None
        self._losing_history = examples.losing_history(module)

    def run(self, inputs: Sequence[Any]) -> Partition:
        nodes = list(self._module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        sources = [self._outer.graph.placeholder(f"input_{index}") for index in range(len(placeholders))]
        # In a part of a graph, as DistributedDataParallel makes them, a size may come before the symbols that it is of.
        for node, source in zip(placeholders, sources, strict=True):
            self._define_numbers(example_of(node), source)
        for index, (node, source) in enumerate(zip(placeholders, sources, strict=True)):
            self._live[node] = value = self._adopt(example_of(node), source)
            if isinstance(value, torch.Tensor):
                self._inputs[self._tracer.place_of(value)] = index
        found = storages([example_of(node) for node in placeholders])
        shared_inputs = len(set(found)) < len(found)
        found += storages([example_of(node) for node in nodes if node.op == "get_attr"])
        self._memory.roots_overlap = len(set(found)) < len(found)

        last_user = {used: node for node in nodes for used in node.all_input_nodes}
        for node in nodes:
            self._reached.add(node)
            if node.op != "placeholder":
                self._live[node] = self._visit(node)
            for each in (*node.all_input_nodes, node):
                if last_user.get(each, each) is node:
                    del self._live[each]
        if self._misled_by:
            return Partition(
                None, [f"a graph with {self._misled_by} on a tensor that PyTorch computes or is given"], []
            )
        if examples.lack_histories(self._module, inputs):
            return Partition(None, ["a graph with an input whose history Dynamo has lost"], [])
        unshared = [] if shared_inputs else sorted(self._written_inputs)
        return Partition(self._outer.finish(), list(self._lacking), unshared)

    def _visit(self, node: Node) -> Any:
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self._module)
            example = example_of(node)
            if isinstance(value, torch.Tensor) and example is None:
                example = self._fake_mode.from_tensor(value, static_shapes=True)
            return self._adopt(example, self._outer.constant(value))
        if node.op == "output":
            self._close()
            return self._copy(node)
        operands = leaves_of([self._live[each] for each in node.all_input_nodes])
        if node.op == "call_function" and not any(isinstance(each, torch.Tensor | Foreign) for each in operands):
            if name_of(node).startswith(_MODES + _INFERENCE_MODE):
                return self._set_mode(node)
            if name_of(node).startswith(_ASIDES):
                return Foreign(self._copy(node), "nothing")
            if example_of(node) is None and "example_value" not in node.meta and not node.users:
                return self._run_outside(node)  # It is there for an effect on something other than tensors.
        if node.target == "item":
            # Dynamo passes a float that changes between calls as a tensor, and reads it where it is used.
            (number,) = operands
            return self._run_outside(node, closes=isinstance(number, torch.Tensor) and not self._is_outside(number))
        if node.target == "requires_grad_" and isinstance(operands[0], torch.Tensor):
            return self._make_leaf(node, operands[0])
        self._expose_operands(node)
        try:
            return self._trace(node, operands)
        except Lacking as lacking:
            cause, name = str(lacking), name_of(node)
            self._lacking[cause if name in cause or "autograd.Function" in cause else f"{cause} (in {name})"] = None
            return self._run_outside(node)

    def _expose_operands(self, node: Node) -> None:
        """PyTorch must see the whole gradient of a tensor that other code has, so that is read from the outer graph."""
        results = [leaf for leaf in leaves_of(example_of(node)) if needs_grad(leaf)]
        if not results and name_of(node) != "setitem":
            return
        for used in node.all_input_nodes:
            example, fake = example_of(used), self._live[used]
            if not isinstance(fake, torch.Tensor):
                continue
            place = self._tracer.place_of(fake)
            if self._watched_places.isdisjoint(ancestry(place)) or not root_of(place).value.needs_grad:
                continue
            if any(example is result for result in results) or (not results and used is node.args[0]):
                continue  # It is changed in place, and others see only what it becomes.
            if not self._is_outside(fake):
                self._close()
            if place in self._watched_places and not isinstance(place, Root):
                root = self._as_root(fake)
                root.origin = place
                self._watched_places.add(root)

    def _as_root(self, fake: torch.Tensor) -> Root:
        """From here on a tensor that the outer graph can give is read from there, even if it is a view."""
        place = self._tracer.place_of(fake)
        if isinstance(place, Root):
            return place
        value = dataclasses.replace(place.value, needs_grad=True)
        root = self._memory.adopt(value, self._memory.source_of(place), root_of(place).read_again)
        self._tracer.bind(fake, root)
        self._memory.roots_overlap = True
        return root

    def _make_leaf(self, node: Node, fake: torch.Tensor) -> torch.Tensor:
        """`requires_grad_` computes nothing, but only PyTorch can have a leaf."""
        self._close()
        self._copy(node)
        root = self._as_root(fake)
        root.value.needs_grad = True
        return fake

    def _set_mode(self, node: Node) -> Any:
        if name_of(node) in _INFERENCE_MODE:
            self._close()
        self._mode_calls[node] = self._copy(node)
        return self._evaluate(node)

    def _trace(self, node: Node, operands: list[Any]) -> Any:
        if isinstance(node.target, HigherOrderOperator) and not is_checkpoint(node):
            custom = name_of(node) == "autograd_function_apply"
            raise Lacking("a custom autograd.Function" if custom else name_of(node))
        unpacks = node.target is operator.getitem and isinstance(self._live.get(node.args[0]), list | tuple)  # type: ignore[arg-type]
        for operand in operands[1:] if is_checkpoint(node) else operands:
            if isinstance(operand, Foreign) and not unpacks:
                raise Lacking(f"{name_of(node)} on {operand.kind}")
        if node.op == "call_module":
            raise Lacking(name_of(node))
        self._memory.module = dynamo.module_of(node)
        if node.meta.get("unbacked_bindings"):
            return self._trace_by_data(node)

        self._memory.checkpoint = node if is_checkpoint(node) else None
        try:
            result, written = self._attempt(node)
        except Cut:
            self._close()
            try:
                result, written = self._attempt(node)
            except Cut as cut:
                raise Lacking(f"{name_of(node)}, which {cut},") from None
        self._drop_false_histories(node, result)
        self._learn(example_of(node), result)
        self._expose_results(result)
        self._separate_detached(example_of(node), result)
        self._written_inputs.update(self._inputs[root] for root in written if root in self._inputs)
        if self._memory.roots_overlap and any(root.source is not None for root in written):
            self._close(result)
        if written and any(isinstance(place, View) for place in self._watched_places):
            bypass_parents(self._places(list(self._live.values())), written)
        return result

    def _paired(self, example: Any, value: Any) -> Iterator[tuple[torch.Tensor, Place]]:
        for each, fake in zip(leaves_of(example), leaves_of(value), strict=False):
            if isinstance(each, torch.Tensor) and isinstance(fake, torch.Tensor):
                yield each, self._tracer.place_of(fake)

    def _learn(self, example: Any, value: Any) -> None:
        """Notes what eager mode would do with the tensors of a node."""
        for each, place in self._paired(example, value):
            for storage in self._read_by_backward.intersection(storages(each)):
                writer = self._last_writers.get(storage)
                root_of(place).read_again |= writer is None or writer in self._reached
            if id(each) in self._watched:
                self._watched_places.add(place)

    def _expose_results(self, result: Any) -> None:
        """As `_expose_operands`, where one result of a node feeds another, as in a checkpoint or a recurrent cell."""
        places = self._places(result)
        watched = [place for place in places if place in self._watched_places]
        if watched and len(places) > 1:
            self._memory.expose(watched, places, self._places([list(self._live.values()), result]))

    def _separate_detached(self, example: Any, result: Any) -> None:
        """A detached tensor that will get a history of its own shares only its memory with what it came from."""
        if needs_grad(example) and not example._is_view() and isinstance(result, torch.Tensor):
            place = self._tracer.place_of(result)
            if isinstance(place, View) and not place.tracked:
                self._close(result)
                self._as_root(result).value.needs_grad = False

    def _drop_false_histories(self, node: Node, result: Any) -> None:
        """A decomposition may give a history to what has none, such as a batch norm's running statistics."""
        for each in (node, *node.all_input_nodes):
            if needs_grad(example_of(each)):
                continue
            for example, place in self._paired(example_of(each), result if each is node else self._live[each]):
                if isinstance(place, Root) and not example.requires_grad and id(example) not in self._losing_history:
                    self._memory.drop_history(place)

    def _attempt(self, node: Node) -> tuple[Any, list[Root]]:
        """Traces a node, and returns its result and what it has changed. A failure changes nothing."""
        mark = self._memory.mark()
        example = example_of(node)
        op = None if id(example) in self._redefined else examples.sole_op(node)
        try:
            result = self._tracer.trace(lambda: self._evaluate(node), op, example)
            if type(result) is tuple and examples.reads_only_first(node):  # A lowering may give no more than that.
                result = result[:1] if self._tracer.knows(result[0]) and not self._tracer.knows(result[-1]) else result
            written = self._memory.written_since(mark)
            if result is None and not written:
                raise Lacking(name_of(node))
            self._check_result(node, result)
        except Exception as error:
            self._memory.undo(mark)
            if isinstance(error, Lacking | Cut):
                raise
            # Dynamo has run the node already, so it is a decomposition that cannot take these arguments.
            raise Lacking(f"{name_of(node)} (its decomposition raised {summary(error)})") from error
        return result, written

    def _check_result(self, node: Node, result: Any) -> None:
        for leaf in leaves_of(result):
            if isinstance(leaf, torch.Tensor):
                shape = self._tracer.place_of(leaf).value.shape
                if shape is None and not node.meta.get("unbacked_bindings"):
                    raise Lacking(f"{name_of(node)}, whose size depends on the data,")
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
        return self._adopt(example_of(node), self._outside(result))

    def _evaluate(self, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._live.__getitem__)
        if is_checkpoint(node):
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
            self._memory.roots_overlap |= not set(storages(example_of(node))).isdisjoint(storages(example_of(used)))
            for place in self._places(self._live[used]):
                root = root_of(place)
                root.value.needs_grad |= getattr(example_of(used), "requires_grad", False)
        return self._adopt(example_of(node), source)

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
        self._define_numbers(example, source)
        if isinstance(example, _NUMBER):
            return example
        if not isinstance(example, torch.Tensor):
            return Foreign(source, "an object that is not a tensor")
        self._misled_by = self._misled_by or self._redefined.get(id(example))
        if kind := unsupported_kind(example):
            return Foreign(source, kind)
        fake = self._tracer.fake_like(example)
        value = self._tracer.value_like(fake)
        if value.shape is None:
            return Foreign(source, "a tensor whose size depends on the data")
        value.needs_grad = example.requires_grad
        self._tracer.bind(fake, self._memory.adopt(value, source, read_again=False))
        self._learn(example, fake)
        return fake

    def _define_numbers(self, example: Any, source: Node) -> None:
        if not isinstance(example, torch.Tensor):
            self._outer.define(example, lambda: source)
            return
        with contextlib.suppress(RuntimeError):  # Nested tensors may have no sizes.
            for dim, size in enumerate(example.shape):
                self._outer.define(size, functools.partial(self._outer.graph.call_method, "size", (source, dim)))

    def _places(self, tree: Any) -> list[Place]:
        return [self._tracer.place_of(leaf) for leaf in tensors_in(tree)]

    def _is_outside(self, tensor: torch.Tensor) -> bool:
        root = root_of(self._tracer.place_of(tensor))
        return root.source is not None and root not in self._memory.written_since(0)

    def _close(self, result: Any = None) -> None:
        self._memory.close(self._places([list(self._live.values()), result]))
