"""A segment: a stretch of the graph without mutation, which warmfuse runs as one compiled function."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Node

import warmfuse as wf
from warmfuse._core import torch_bridge as native
from warmfuse._modes import plain_modes
from warmfuse._trees import leaves_of
from warmfuse.torch_backend import bridge
from warmfuse.torch_backend.guards import Report
from warmfuse.torch_backend.in_place import Targets
from warmfuse.torch_backend.lowering import DTYPES, Lowering, Out
from warmfuse.torch_backend.outer import Lacking, drifts, summary

Number = int | float | bool
_Tensor = TypeVar("_Tensor", wf.Tensor, torch.Tensor)


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor that never changes. Here and in steps, a `Node` is a number that the outer graph computes."""

    dtype: torch.dtype
    device: torch.device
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
    #: The path of PyTorch's module that it is in.
    module: str = ""


def leaves(tree: Sequence[Any]) -> list[Value | Node]:
    found: list[Value | Node] = []
    for item in tree:
        if isinstance(item, (Value, Node)):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += leaves(item)
    return found


def _reads(step: Step) -> list[Value | Node]:
    return leaves(step.args) + [size for each in step.results for size in each.shape or () if isinstance(size, Node)]


def _takes_tensors(step: Step) -> bool:
    """With 16 bits, a tensor would be rounded where a number is not."""
    return step.lowering.takes_tensors and step.results[0].dtype in (torch.float32, torch.float64)


def needed_for(steps: Sequence[Step], outputs: Sequence[Value]) -> tuple[list[Step], dict[Value | Node, None]]:
    """Those of `steps` that `outputs` need. Then the outputs and all that the steps read, last first."""
    needed: dict[Value | Node, None] = dict.fromkeys(outputs)
    found = []
    for step in reversed(steps):
        if any(result in needed for result in step.results):
            found.append(step)
            needed.update(dict.fromkeys(_reads(step)))
    return found[::-1], needed


class Segment:
    """Computes `outputs` by `steps`. It is called with `tensors` and then `numbers`.

    The steps' results are all on `device`. An operand may be on the CPU, and is then copied there. The memory of the
    inputs and outputs in `fleeting` may change before the backward pass. `updates` gives new values to inputs, which
    are overwritten where they lie; then nothing needs a gradient.
    """

    def __init__(
        self,
        name: str,
        device: torch.device,
        steps: Sequence[Step],
        outputs: Sequence[Value],
        orders: Sequence[bridge.Order],
        updates: Mapping[Value, Value],
        fleeting: Container[Value],
        report: Report,
    ) -> None:
        self._steps, needed = needed_for(steps, [*outputs, *updates.values()])
        apart = {result for step in self._steps for result in step.results}.union(updates)
        self.tensors = [each for each in reversed(needed) if isinstance(each, Value) and each not in apart]
        self.tensors += updates
        self.numbers = [each for each in needed if isinstance(each, Node)]
        self._as_tensors = {each for each in self.numbers if drifts(each)}
        if self._as_tensors:
            self._as_tensors -= {each for step in self._steps if not _takes_tensors(step) for each in _reads(step)}
        self._updates = updates
        self._targets = Targets()
        self._outputs = outputs
        self._plan = bridge.Plan(
            device,
            orders,
            tracked=[output.needs_grad for output in outputs],
            fleeting_inputs={index for index, value in enumerate(self.tensors) if value in fleeting},
            fleeting_results={index for index, value in enumerate(outputs) if value in fleeting},
        )
        self._report = report
        self._refused = False
        self._run: Callable[..., Sequence[wf.Tensor]] = self._record
        if not any(step.lowering.counts for step in self._steps):
            # The steps are then gone through once for each set of shapes, and other calls go straight to the core.
            self._run = wf.jit(self._record, name=name, capture="once")
        if any(step.lowering.random for step in self._steps):
            self._run = functools.partial(bridge.seeded_by_pytorch, device, self._run)

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> Sequence[torch.Tensor]:
        if self._refused:
            return self._run_in_pytorch(tensors, numbers)
        try:
            if not self._updates:
                return self._call(tensors, numbers)
            with self._targets.at(tensors[-len(self._updates) :]):
                return self._call(tensors[: -len(self._updates)], numbers)
        except Lacking as lacking:
            cause = str(lacking)
        results = self._run_in_pytorch(tensors, numbers)  # If the arguments are at fault, PyTorch now says so.
        self._report([cause])
        self._refused = True
        return results

    def _call(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> Sequence[torch.Tensor]:
        given = [
            wf.tensor(number, dtype=wf.float64, device="cpu") if node in self._as_tensors else number
            for node, number in zip(self.numbers, numbers, strict=True)
        ]
        return bridge.call(lambda inputs: self._run(inputs, given), tensors, self._plan)

    def _known(self, tensors: Sequence[Any], numbers: Sequence[Number]) -> dict[Value | Node, Any]:
        return dict(zip([*self.tensors, *self.numbers], [*tensors, *numbers], strict=True))

    def _run_in_pytorch(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[torch.Tensor]:
        with torch.enable_grad(), torch._C._DisableAutocast():
            fleeting = self._plan.fleeting_inputs
            known = self._known(
                [(x.clone() if at in fleeting else x).contiguous() for at, x in enumerate(tensors)], numbers
            )
            for step in self._steps:
                first = step.results[0]
                args, shape = _resolved(step.args, known, step.tracked), _resolved(first.shape or (), known)
                found = leaves_of(step.lowering.eager(args, first.dtype, shape, first.device))[: len(step.results)]
                known.update(
                    (value, each.to(value.device, value.dtype).contiguous())
                    for value, each in zip(step.results, found, strict=True)
                )
            results = [
                _laid_out(known[value], order).clone()
                for value, order in zip(self._outputs, self._plan.orders, strict=True)
            ]
        with torch.no_grad():
            updated = [known[value].clone() for value in self._updates.values()]
            for target, new in zip(tensors[len(tensors) - len(updated) :], updated, strict=True):
                target.copy_(new)
        return results

    def _record(self, tensors: Sequence[wf.Tensor], numbers: Sequence[Number]) -> list[wf.Tensor]:
        fleeting = self._plan.fleeting_inputs
        inputs = [bridge.snapshot(x) if at in fleeting else x for at, x in enumerate(tensors)]
        known = self._known([*inputs, *map(bridge.snapshot, self._targets.twins)], numbers)
        with plain_modes(), wf.default_device(str(self._plan.device)):
            for checkpoint, group in itertools.groupby(self._steps, lambda step: step.checkpoint):
                if checkpoint is None:
                    _record_steps(list(group), known)
                else:
                    self._record_checkpoint(list(group), known)
            try:
                for target, value in zip(self._targets.twins, self._updates.values(), strict=True):
                    target.copy_(known[value])
            except wf.Error as error:
                raise Lacking(f"a write to this tensor ({summary(error)})") from error
        return [_laid_out(known[value], order) for value, order in zip(self._outputs, self._plan.orders, strict=True)]

    def _record_checkpoint(self, steps: Sequence[Step], known: dict[Value | Node, Any]) -> None:
        outside = (step for step in self._steps if step.checkpoint is not steps[0].checkpoint)
        used = {*self._outputs, *self._updates.values(), *(each for step in outside for each in _reads(step))}
        results = [result for step in steps for result in step.results if result in used]

        def block() -> list[wf.Tensor]:
            _record_steps(steps, known)
            return [known[result] for result in results]

        known.update(zip(results, wf.checkpoint(block), strict=True))


def _resolved(args: Sequence[Any], known: dict[Value | Node, Any], tracked: bool = False) -> list[Any]:
    found = list(args)
    for index, arg in enumerate(args):
        if isinstance(arg, Value):
            found[index] = known[arg] if tracked else known[arg].detach()
        elif isinstance(arg, Node):
            found[index] = known[arg]
        elif isinstance(arg, (list, tuple)):
            found[index] = _resolved(arg, known, tracked)
    return found


def _moved(arg: Any, device: wf.Device) -> Any:
    if isinstance(arg, list):
        return [_moved(item, device) for item in arg]
    return arg.to(device) if isinstance(arg, wf.Tensor) and arg.device != device else arg


def _record_steps(steps: Sequence[Step], known: dict[Value | Node, Any]) -> None:
    for module, group in itertools.groupby(steps, lambda step: step.module):
        native.in_module(module, functools.partial(_record_in_module, list(group), known))


def _record_in_module(steps: Sequence[Step], known: dict[Value | Node, Any]) -> None:
    device = wf.get_default_device()
    on_cpu = device.type == "cpu"
    for step in steps:
        first, name = step.results[0], step.lowering.name
        out = Out(DTYPES[first.dtype], _resolved(first.shape or (), known))
        args = _resolved(step.args, known, step.tracked)
        try:
            found = step.lowering.apply(args if on_cpu else _moved(args, device), out)
        except Exception as error:
            raise Lacking(f"{name} on these arguments ({summary(error)})") from error
        for value, tensor in zip(step.results, [found] if isinstance(found, wf.Tensor) else found, strict=True):
            if value.shape is not None and list(tensor.shape) != (expected := _resolved(value.shape, known)):
                raise Lacking(f"{name} giving the shape {expected}")
            known[value] = tensor.to(DTYPES[value.dtype])


def _laid_out(tensor: _Tensor, order: bridge.Order) -> _Tensor:
    if order is None:
        return tensor
    moved = tensor.permute(order)
    # In warmfuse only a clone has a say in the layout: `contiguous` goes by the views that were taken.
    dense = moved.clone() if isinstance(moved, wf.Tensor) else moved.contiguous()
    return dense.permute([order.index(dim) for dim in range(len(order))])
