"""Calls warmfuse on PyTorch's tensors, without copies, on its threads or stream, as one node of its autograd graph."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch

import warmfuse as wf
from warmfuse._core import call_with_precision
from warmfuse._core import torch_bridge as native
from warmfuse.torch_backend.gpu import gpu_at
from warmfuse.torch_backend.lowering.table import TORCH_DTYPES

_T = TypeVar("_T")
#: The dimensions of a dense tensor from the outermost in memory to the innermost; None if that is 0, 1, 2 ...
Order = list[int] | None
Run = Callable[[list[wf.Tensor]], Sequence[wf.Tensor | None]]


def _find_openmp() -> native.OpenMp | None:
    library = ctypes.CDLL(torch._C.__file__)  # A search from here finds the runtime that PyTorch is linked with.
    names = ("GOMP_parallel", "omp_get_thread_num")
    if not all(hasattr(library, name) for name in names):
        return None
    return native.OpenMp(*(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names))


_openmp = _find_openmp()
_generator_lock = threading.Lock()
# From 2.9 on, PyTorch has a precision for each kind of device, and its older getter raises if those differ.
_precision_of = getattr(torch._C, "_get_fp32_precision_getter", None)
_PRECISIONS = {"tf32": "high", "bf16": "medium"}


def seeded_by_pytorch(device: torch.device, function: Callable[..., _T], *args: Any) -> _T:
    """Calls `function` with warmfuse's generator seeded by PyTorch's for `device`, and then puts it back."""
    with _generator_lock:
        on_cpu = device.type == "cpu"
        seed = (
            int(torch.empty((), dtype=torch.int64, device=device).random_()) if on_cpu else gpu_at(device).draw_seed()
        )
        state = wf.get_rng_state()
        wf.set_rng_state((seed, 0))
        try:
            return function(*args)
        finally:
            wf.set_rng_state(state)


snapshot = native.snapshot


@dataclasses.dataclass
class Plan:
    """What PyTorch expects of a call."""

    device: torch.device
    orders: Sequence[Order]
    #: Which results get a history; by default, those that have one in warmfuse.
    tracked: Sequence[bool] = ()
    #: The positions of those whose memory may change before the backward pass. The inputs are read by `snapshot`.
    fleeting_inputs: Container[int] = ()
    fleeting_results: Container[int] = ()


def call(run: Run, tensors: Sequence[torch.Tensor], plan: Plan) -> Sequence[Any]:
    """The results of `run`, each dense in its order and in memory of its own."""
    if any(plan.tracked):
        # Nothing tells when an inference tensor changes.
        tensors = [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors]
        with torch.enable_grad():
            return _Node.apply(_Job(run, plan), *tensors)  # type: ignore[no-any-return]
    return _as_pytorch_would(plan.device, lambda: _to_torch(run(borrow(tensors)), plan))


def _matmul_precision(on_cpu: bool) -> str:
    if _precision_of is None:
        return torch.get_float32_matmul_precision()
    return _PRECISIONS.get(_precision_of("mkldnn" if on_cpu else "cuda", "matmul"), "highest")


def _as_pytorch_would(device: torch.device, body: Callable[[], _T]) -> _T:
    """All that borrows, computes or hands over a tensor is within this."""
    on_cpu = device.type == "cpu"
    if (precision := _matmul_precision(on_cpu)) != wf.get_float32_matmul_precision():
        body = cast(Callable[[], _T], functools.partial(call_with_precision, precision, body))
    if not on_cpu:
        return gpu_at(device).run(body)
    # OpenMP's threads spin for milliseconds after each op of PyTorch's, so a second pool would fight them for cores.
    result: _T = body() if _openmp is None else _openmp.run(torch.get_num_threads(), body)
    return result


def borrow(tensors: Sequence[torch.Tensor]) -> list[wf.Tensor]:
    return [native.borrow(torch._C._to_dlpack(tensor)) for tensor in tensors]


def _to_torch(results: Sequence[wf.Tensor | None], plan: Plan) -> list[Any]:
    def convert(result: wf.Tensor, order: Order) -> torch.Tensor:
        if result.device.type != "cpu":
            return gpu_at(plan.device).tensor_of(result, order, TORCH_DTYPES[result.dtype])
        tensor: torch.Tensor = torch._C._from_dlpack(native.hand_over(result, order))
        # Only PyTorch's own storage can grow, as `out=torch.empty(0)` needs.
        return tensor if tensor.numel() else tensor.clone()

    return [
        None if result is None else convert(result, order) for result, order in zip(results, plan.orders, strict=True)
    ]


def _plain(grad: torch.Tensor) -> torch.Tensor:
    """A gradient with its elements in memory. Dynamo has seen to the inputs, but autograd passes on anything."""
    grad = grad.to_dense().resolve_neg()
    if not torch._C._has_storage(grad):
        raise NotImplementedError("warmfuse: a backward pass cannot be vectorised, as by vmap or is_grads_batched")
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device) if grad._is_zerotensor() else grad


def _with_present_history(tensor: torch.Tensor) -> torch.Tensor:
    """An alias whose history no later write to `tensor` changes."""
    if tensor.is_leaf:
        return tensor
    with torch.enable_grad():
        return torch.ops.aten._unsafe_view(tensor, tensor.shape)  # type: ignore[no-any-return]


class _Loan:
    """A tensor that a backward pass will read where it lies. Without a `twin`, warmfuse owns the memory."""

    __slots__ = ("_address", "_alias", "_twin", "_version")

    def __init__(self, alias: torch.Tensor, twin: wf.Tensor | None = None) -> None:
        self._twin = twin
        self._take(alias)

    def _take(self, alias: torch.Tensor) -> None:
        self._alias, self._version, self._address = alias, alias._version, alias.data_ptr()

    def replace(self, unpacked: torch.Tensor) -> None:
        """Goes over to what a saved-tensor hook has given back."""
        old = self._alias
        if unpacked.data_ptr() == old.data_ptr():
            return
        if unpacked.stride() != old.stride():
            distinct = tuple(slice(None) if stride else slice(1) for stride in old.stride())
            copy = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device=old.device)
            copy[distinct] = unpacked.detach()[distinct]
            unpacked = copy
        self._alias, self._version = unpacked.detach(), unpacked._version

    def renew(self) -> None:
        """Follows a storage that has moved, as under FSDP. PyTorch's own check for a change is off under hooks."""
        alias = self._alias
        if alias._version != self._version:
            self._fail("been modified by an inplace operation")
        if self._twin is None or alias.data_ptr() == self._address or alias.numel() == 0:
            return
        last = sum((size - 1) * stride for size, stride in zip(alias.shape, alias.stride(), strict=True))
        if (alias.storage_offset() + last) * alias.element_size() >= alias.untyped_storage().nbytes():
            self._fail("lost its storage")
        twin = self._twin
        _as_pytorch_would(alias.device, lambda: native.relocate(twin, *borrow([alias])))
        self._take(alias)

    def _fail(self, event: str) -> NoReturn:
        shape = list(self._alias.shape)
        raise RuntimeError(f"warmfuse: a tensor of shape {shape} that the backward pass needs has {event}")


@dataclasses.dataclass
class _Job:
    run: Run
    plan: Plan
    #: For a derivative: warmfuse's twins of the first tensors, which are those that the node before has kept.
    known: Sequence[wf.Tensor] = ()
    loans: Sequence[_Loan] = ()


@dataclasses.dataclass
class _Graph:
    """A call's history in warmfuse. Its saved values live as long as this does."""

    device: torch.device
    inputs: list[wf.Tensor]
    outputs: Sequence[wf.Tensor | None]
    #: The twins of the node's saved tensors, and then of `unread`.
    kept: list[wf.Tensor]
    #: The inputs that the gradients depend on, and are not computed from. Only their histories matter.
    unread: list[torch.Tensor]
    loans: list[_Loan]
    #: The loans whose tensors went through saved-tensor hooks, by their positions among the saved.
    packed: dict[int, _Loan]


class _Node(torch.autograd.Function):
    """A call of warmfuse. With `create_graph` its backward is such a node in turn, so any order follows."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        first, plan = len(job.known), job.plan
        aliases = [tensor.detach() for tensor in tensors[first:]]  # They keep the storages if `.data` is set.

        def run() -> tuple[Any, ...]:
            inputs = borrow(aliases)
            for twin, needs_grad in zip(inputs, ctx.needs_input_grad[1 + first :], strict=True):
                if needs_grad:
                    twin.requires_grad_()
            with wf.enable_grad():
                outputs = job.run(inputs)
            return inputs, outputs, *native.saved(inputs, outputs), _to_torch(outputs, plan)

        inputs, outputs, held_inputs, held_outputs, results = _as_pytorch_would(plan.device, run)
        twins, held = [*job.known, *inputs], [*range(first), *(first + index for index in held_inputs)]
        read = [index for index in held if index not in plan.fleeting_inputs]
        unread = [index for index in held if index in plan.fleeting_inputs and ctx.needs_input_grad[1 + index]]
        hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        lent = {}
        for index in held_outputs:
            if hooked or index in plan.fleeting_results:
                results[index] = results[index].clone()
            else:
                lent[index] = results[index].detach()  # Warmfuse has its history.
        ctx.save_for_backward(*(tensors[index] for index in read), *lent.values())
        borrowed = {at: _Loan(aliases[index - first], twins[index]) for at, index in enumerate(read) if index >= first}
        results_lent = (_Loan(alias, None if alias.is_cpu else outputs[index]) for index, alias in lent.items())
        loans = [*job.loans, *borrowed.values(), *results_lent]
        kept = [
            *(twins[index] for index in read),
            *(outputs[index] for index in lent),
            *(twins[index] for index in unread),
        ]
        histories = [_with_present_history(tensors[index]) for index in unread]
        ctx.graph = _Graph(plan.device, twins, outputs, kept, histories, loans, borrowed if hooked else {})
        tracked = plan.tracked or [output is None or output.requires_grad for output in outputs]
        ctx.mark_non_differentiable(*(result for result, each in zip(results, tracked, strict=True) if not each))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # It may be called from a compiled training step.
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors  # Raises if one has changed, or an earlier pass has freed them.
        graph: _Graph | None = ctx.graph
        if graph is None:
            raise RuntimeError("warmfuse: trying to backward through the graph a second time; set retain_graph=True")
        for at, loan in graph.packed.items():
            loan.replace(saved[at])
        for loan in graph.loans:
            loan.renew()
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.graph = None
        outputs, seeds = [], []
        for output, grad in zip(graph.outputs, grads, strict=True):
            if grad is not None and output is not None and output.requires_grad:
                outputs.append(output)
                seeds.append(_plain(grad))
        wanted = ctx.needs_input_grad[1:]
        if not outputs:
            return (None,) * (1 + len(wanted))
        inputs = list(itertools.compress(graph.inputs, wanted))
        create_graph = torch.is_grad_enabled()

        def derivative(twins: list[wf.Tensor]) -> Sequence[wf.Tensor | None]:
            # Warmfuse's graph is retained for whichever nodes still hold it.
            return wf.autograd.grad(outputs, inputs, twins, True, create_graph, allow_unused=True)

        plan = Plan(graph.device, [None] * len(inputs), fleeting_inputs=range(len(saved), len(graph.kept)))
        if create_graph:
            found = iter(_Node.apply(_Job(derivative, plan, graph.kept, graph.loans), *saved, *graph.unread, *seeds))
        else:
            found = iter(call(derivative, seeds, plan))
        return None, *(next(found) if each else None for each in wanted)
