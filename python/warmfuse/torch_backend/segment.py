"""A segment: a stretch of the graph without mutation, which warmfuse runs as one compiled function."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

import warmfuse as wf
from warmfuse.torch_backend import bridge
from warmfuse.torch_backend.lowering import DTYPES, Lowering, Out


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor that never changes. Here and in steps, a `Node` is a number that the outer graph computes."""

    dtype: torch.dtype
    #: None if it depends on the data.
    shape: tuple[int | Node, ...] | None
    #: May be true of a value that turns out not to need one, but never the reverse.
    needs_grad: bool


@dataclasses.dataclass(eq=False)
class Step:
    lowering: Lowering
    args: Sequence[Any]
    results: Sequence[Value]
    #: Whether gradients were on.
    tracked: bool
    #: Shared by the steps of one activation checkpoint.
    checkpoint: object = None


def leaves(tree: Any) -> Iterator[Value | Node]:
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from leaves(item)
    elif isinstance(tree, Value | Node):
        yield tree


def _reads(step: Step) -> Iterator[Value | Node]:
    return leaves([step.args, [result.shape for result in step.results]])


class Segment:
    """Computes `outputs` by those of `steps` that they need. It is called with `tensors` and then `numbers`."""

    def __init__(self, name: str, steps: Sequence[Step], outputs: Sequence[Value], orders: Sequence[bridge.Order]):
        needed: dict[Value | Node, None] = dict.fromkeys(outputs)
        self._steps: list[Step] = []
        for step in reversed(steps):
            if any(result in needed for result in step.results):
                self._steps.append(step)
                needed.update(dict.fromkeys(_reads(step)))
        self._steps.reverse()
        computed = {result for step in self._steps for result in step.results}
        self.tensors = [each for each in reversed(needed) if isinstance(each, Value) and each not in computed]
        self.numbers = [each for each in needed if isinstance(each, Node)]
        self._outputs = outputs
        self._orders = orders
        self._tracked = [output.needs_grad for output in outputs]
        self._run: Callable[..., Sequence[wf.Tensor]] = self._record
        if not any(step.lowering.counts for step in self._steps):
            # The steps are then gone through once for each set of shapes, and other calls go straight to the core.
            self._run = wf.jit(self._record, name=name, capture="once")
        if any(step.lowering.random for step in self._steps):
            self._run = functools.partial(bridge.seeded_by_pytorch, self._run)

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[int | float | bool]) -> Sequence[torch.Tensor]:
        return bridge.call(lambda inputs: self._run(inputs, list(numbers)), tensors, self._orders, self._tracked)

    def _record(self, tensors: Sequence[wf.Tensor], numbers: Sequence[int | float | bool]) -> list[wf.Tensor]:
        known: dict[Value | Node, Any] = dict(zip([*self.tensors, *self.numbers], [*tensors, *numbers], strict=True))
        with wf.default_device("cpu"), wf.autocast(enabled=False):
            for checkpoint, group in itertools.groupby(self._steps, lambda step: step.checkpoint):
                if checkpoint is None:
                    _record_steps(list(group), known)
                else:
                    self._record_checkpoint(list(group), known)
        return [_laid_out(known[value], order) for value, order in zip(self._outputs, self._orders, strict=True)]

    def _record_checkpoint(self, steps: Sequence[Step], known: dict[Value | Node, Any]) -> None:
        outside = (step for step in self._steps if step.checkpoint is not steps[0].checkpoint)
        used = {*self._outputs, *(each for step in outside for each in _reads(step))}
        results = [result for step in steps for result in step.results if result in used]

        def block() -> list[wf.Tensor]:
            _record_steps(steps, known)
            return [known[result] for result in results]

        known.update(zip(results, wf.checkpoint(block), strict=True))


def _record_steps(steps: Sequence[Step], known: dict[Value | Node, Any]) -> None:
    def resolve(arg: Any, tracked: bool) -> Any:
        if isinstance(arg, list | tuple):
            return [resolve(item, tracked) for item in arg]
        if isinstance(arg, Value) and not tracked:
            return known[arg].detach()
        return known[arg] if isinstance(arg, Value | Node) else arg

    for step in steps:
        first = step.results[0]
        out = Out(DTYPES[first.dtype], resolve(first.shape or (), False))
        found = step.lowering.apply(resolve(step.args, step.tracked), out)
        for value, tensor in zip(step.results, [found] if isinstance(found, wf.Tensor) else found, strict=True):
            if value.shape is not None and list(tensor.shape) != (expected := resolve(value.shape, False)):
                raise AssertionError(f"warmfuse: {step.lowering.name} gave the shape {tensor.shape}, not {expected}")
            known[value] = tensor.to(DTYPES[value.dtype])


def _laid_out(tensor: wf.Tensor, order: bridge.Order) -> wf.Tensor:
    if order is None:
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
