"""Functionalisation: tensors that share memory and change, as values that do neither.

Each tensor is a root, which owns memory, or a view of one. A write gives its root a new value, from which views are
taken again when they are next read. Only roots enter and leave a segment; PyTorch takes the views that it needs from
them, so results alias each other and the inputs just as they do in eager mode, in the eyes of autograd too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from warmfuse.torch_backend.bridge import Order
from warmfuse.torch_backend.guards import Report
from warmfuse.torch_backend.lowering import RESHAPE, Lowering, put_back
from warmfuse.torch_backend.outer import Lacking, Outer
from warmfuse.torch_backend.segment import Segment, Step, Value, leaves, needed_for


class Cut(Exception):
    """A node must begin a segment: it needs PyTorch to see the writes so far, or is on another device."""

    def __init__(self, cause: str = "changes a tensor behind the back of autograd") -> None:
        super().__init__(cause)


@dataclasses.dataclass(eq=False)
class Root:
    value: Value
    order: Order = None
    #: Where the outer graph has it; None while only the open segment does.
    source: Node | None = None
    #: Its value has been changed with gradients off, and so has lost a history that the tensor still has.
    lost_history: bool = False
    #: Whether eager mode's backward pass reads this memory. If not, it may change, and so ours must not either.
    read_again: bool = False
    #: The view that it is to PyTorch, if it was made a root so that a hook sees its gradient.
    origin: View | None = None


@dataclasses.dataclass(eq=False)
class View:
    parent: Root | View
    op: Callable[..., torch.Tensor]
    #: The arguments after the parent, as PyTorch and as the lowering take them.
    op_args: Sequence[Any]
    lowering: Lowering
    args: Sequence[Any]
    tracked: bool
    #: Gives its dtype and shape.
    value: Value
    source: Node | None = None


Place = Root | View


def root_of(place: Place) -> Root:
    return place if isinstance(place, Root) else root_of(place.parent)


def ancestry(place: Place) -> Iterator[Place]:
    yield place
    if isinstance(place, View):
        yield from ancestry(place.parent)


def _unshared(place: Place) -> Place:
    """The same elements, by views of their base that nothing else knows."""
    if isinstance(place, View):
        return dataclasses.replace(place, parent=_unshared(place.parent), source=None)
    return place if place.origin is None else _unshared(place.origin)


def bypass_parents(places: Iterable[Place], written: Iterable[Root]) -> None:
    """After a write, PyTorch sends the gradient of an older view straight to its base, past any views between."""
    bases = {root_of(_unshared(root)) for root in written}
    for place in places:
        if isinstance(place, View) and root_of(parent := _unshared(place.parent)) in bases:
            place.parent = parent


def _hint(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled, or a plausible one where it depends on the data. Adds no guard."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    known = size.node.hint
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 1024)) if known is None else known)


def order_of(tensor: torch.Tensor) -> Order:
    strides = [_hint(stride) for stride in tensor.stride()]
    sizes = [_hint(size) for size in tensor.shape]
    order = sorted(range(tensor.dim()), key=lambda dim: (-strides[dim], sizes[dim] == 1))
    moving = [dim for dim in order if sizes[dim] != 1]
    return None if moving == sorted(moving) or 0 in sizes else order


def _passes_gradient(place: Place) -> bool:
    return isinstance(place, Root) or (place.tracked and _passes_gradient(place.parent))


class Memory:
    def __init__(self, outer: Outer, name: str, report: Report) -> None:
        self._outer = outer
        self._name = name
        self._report = report
        self._steps: list[Step] = []
        #: Where the outer graph has each value that segments may read.
        self._sources: dict[Value, Node] = {}
        #: The roots whose memory those values are in.
        self._homes: dict[Value, Root] = {}
        #: The roots that the open segment has changed, each with what it was before, in order.
        self._writes: list[tuple[Root, Root]] = []
        #: The views that the open segment has taken, by the value that their parent had.
        self._views: dict[tuple[View, Value], Value] = {}
        #: Where the open segment computes, once that is known.
        self._device: torch.device | None = None
        self._constants: set[Value] = set()
        #: These two are those of the steps to come.
        self.checkpoint: object = None
        self.module = ""
        #: Whether two roots may share memory, so that the outer graph must make each write before the next read.
        self.roots_overlap = False

    def adopt(self, value: Value, source: Node, read_again: bool) -> Root:
        self._sources[value] = source
        self._homes[value] = Root(value, source=source, read_again=read_again)
        return self._homes[value]

    def constant(self, value: Value, data: torch.Tensor) -> Root:
        """A root of its own, which a caller gets a copy of, and may change."""
        if value.device.type == "cpu":
            self._constants.add(value)
        else:
            self._claim(value.device)
        return Root(self.adopt(value, self._outer.constant(data), True).value)

    def _claim(self, device: torch.device) -> None:
        if self._device not in (None, device):
            raise Cut("computes on two devices")
        self._device = device

    def compute(self, lowering: Lowering, args: Sequence[Any], like: Sequence[Value], tracked: bool) -> list[Value]:
        operands, device = [arg for arg in leaves(args) if isinstance(arg, Value)], like[0].device
        for each in operands:
            is_small = each.device.type == "cpu" and (each.shape == () or each in self._constants)
            if each.device != device and not is_small:
                raise Lacking(f"a copy from {each.device} to {device}")
        self._claim(device)
        flows = tracked and any(each.needs_grad for each in operands)
        results = [Value(each.dtype, each.device, each.shape, flows and each.dtype.is_floating_point) for each in like]
        self._steps.append(Step(lowering, args, results, tracked, self.checkpoint, self.module))
        return results

    def read(self, place: Place, tracked: bool) -> Value:
        if isinstance(place, Root):
            if tracked and place.lost_history:
                raise Cut
            return place.value
        parent = self.read(place.parent, tracked and place.tracked)
        if (place, parent) not in self._views:
            (value,) = self.compute(place.lowering, [parent, *place.args], [place.value], place.tracked)
            self._views[place, parent] = value
        return self._views[place, parent]

    def write(self, place: Place, value: Value, tracked: bool) -> None:
        root = root_of(place)
        if value.needs_grad and not _passes_gradient(place):
            raise Lacking("a write that needs a gradient into a detached tensor")
        tracked = tracked and _passes_gradient(place)
        loses_history = not tracked and root.value.needs_grad
        if loses_history and root.value not in self._sources:
            raise Cut
        while isinstance(place, View):
            parent = self.read(place.parent, tracked)
            args = [parent, value, place.args]
            (value,) = self.compute(put_back(place.lowering), args, [parent], tracked)
            place = place.parent
        self._writes.append((root, dataclasses.replace(root)))
        root.value = value
        root.lost_history |= loses_history

    def drop_history(self, root: Root) -> None:
        if root.value.needs_grad and root.value not in self._sources:
            (root.value,) = self.compute(RESHAPE, [root.value], [root.value], tracked=False)

    def mark(self) -> int:
        return len(self._writes)

    def written_since(self, mark: int) -> list[Root]:
        return [root for root, _ in self._writes[mark:]]

    def undo(self, mark: int) -> None:
        """Takes back the writes since `mark`. Their steps stay, and are dropped as nothing needs them."""
        while len(self._writes) > mark:
            root, before = self._writes.pop()
            root.value, root.lost_history = before.value, before.lost_history

    def close(self, live: Iterable[Place]) -> None:
        """Ends the segment. Afterwards the outer graph has the root of each of `live`, and has made the writes."""
        changed = [root for root in self.written_since(0) if root.source is not None]
        roots = list(dict.fromkeys([*(root for root in map(root_of, live) if root.source is None), *changed]))
        if roots:
            self._emit(self._steps, roots)
        self._steps = []
        self._writes = []
        self._views = {}
        self._device = None

    def expose(self, watched: Sequence[Place], results: Sequence[Place], live: Sequence[Place]) -> None:
        """Where one of `watched` feeds another of `results`, the steps up to it become a segment of their own.

        The later ones read it from the outer graph, so that PyTorch sees its whole gradient.
        """
        values = {place: self.read(place, tracked=False) for place in watched}
        positions = {value: index for index, step in enumerate(self._steps) for value in step.results}
        for place in sorted(watched, key=lambda place: positions.get(root_of(place).value, -1)):
            value, root = values[place], root_of(place)
            others = [each.value for each in map(root_of, results) if each is not root and each.value.needs_grad]
            if value not in needed_for(self._steps, others)[1]:
                continue
            if root.source is None:
                self._emit_up_to(root.value, live)
            if isinstance(place, View) and root.value in self._sources:
                self._steps = [step for step in self._steps if value not in step.results]
                self._sources[value], self._homes[value] = self.source_of(place), root

    def _emit_up_to(self, last: Value, live: Sequence[Place]) -> None:
        end = 1 + next(index for index, step in enumerate(self._steps) if last in step.results)
        earlier, later = self._steps[:end], self._steps[end:]
        computed = {value for step in earlier for value in step.results}
        roots = list(dict.fromkeys([*map(root_of, live), *self.written_since(0)]))
        finished = {root.value: root for root in roots if root.source is None and root.value in computed}
        self._steps, needed = needed_for(later, [root.value for root in roots])
        passing = {each: Root(each, read_again=True) for each in needed if isinstance(each, Value) and each in computed}
        self._writes = [write for write in self._writes if write[0].value not in finished]
        self._emit(earlier, list((passing | finished).values()))
        for value, root in (passing | finished).items():
            self._sources[value], self._homes[value] = self._sources[root.value], root
        remaining = {value for step in self._steps for value in step.results}
        self._views = {key: value for key, value in self._views.items() if value in remaining}

    def source_of(self, place: Place) -> Node:
        """The outer graph's node for a tensor whose root it has."""
        if place.source is None:
            assert isinstance(place, View)
            parent = self.source_of(place.parent)
            place.source = self._outer.call_with_grad(place.tracked, place.op, parent, *place.op_args)
        return place.source

    def _writable(self, roots: Sequence[Root]) -> dict[Root, Value]:
        """Those of `roots` that a segment can overwrite where they lie, each with its value until then."""
        firsts = {root: before.value for root, before in reversed(self._writes)}
        return {
            root: firsts[root]
            for root in ([] if self.roots_overlap else roots)
            if root.source is not None and all(isinstance(size, int) for size in root.value.shape or ())
        }

    def _emit(self, steps: Sequence[Step], roots: Sequence[Root]) -> None:
        outer = self._outer
        outputs = [root.value for root in roots]
        steps, needed = needed_for(steps, outputs)
        # The backward pass reads inputs where they lie, so it needs a copy of those that are about to be overwritten.
        tracked = any(value.needs_grad for value in outputs)
        overwritten = {root.source for root in self.written_since(0)} if tracked else set()
        homes = {each: self._homes[each] for each in needed if each in self._homes} | {
            each.value: each for each in roots
        }
        fleeting = {value for value, root in homes.items() if tracked and not root.read_again}
        on_gpu = (
            value.device for value in (*outputs, *(step.results[0] for step in steps)) if value.device.type != "cpu"
        )
        device = next(on_gpu, torch.device("cpu"))
        in_place = {} if tracked or device.type != "cpu" else self._writable(roots)
        returned = [root for root in roots if root not in in_place]
        values, orders = [root.value for root in returned], [root.order for root in returned]
        updates = {old: root.value for root, old in in_place.items()}
        segment = Segment(self._name, device, steps, values, orders, updates, fleeting, self._report)
        tensors = [self._sources[value] for value in segment.tensors]
        tensors = [outer.call_with_grad(True, torch.clone, each) if each in overwritten else each for each in tensors]
        results = outer.graph.call_method("run", (outer.constant(segment), tensors, segment.numbers))
        for index, root in enumerate(returned):
            result = outer.item(results, index)
            if root.source is None:
                root.source = result
            else:
                outer.call_with_grad(root.value.needs_grad, torch.Tensor.copy_, root.source, result)
        for root in roots:
            assert root.source is not None
            root.value = dataclasses.replace(root.value, needs_grad=root.value.needs_grad or root.lost_history)
            root.lost_history = False
            self._sources[root.value], self._homes[root.value] = root.source, root
