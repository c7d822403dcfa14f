"""Follows a node of Dynamo's graph down to ATen ops that have a lowering, and records those."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from warmfuse._core import max_rank
from warmfuse._trees import leaves_of
from warmfuse.torch_backend import gpu, lowering
from warmfuse.torch_backend.bridge import Order
from warmfuse.torch_backend.memory import Memory, Place, Root, View, order_of
from warmfuse.torch_backend.outer import Lacking, Outer
from warmfuse.torch_backend.repeats import Repeats
from warmfuse.torch_backend.segment import Value
from warmfuse.torch_backend.trees import tensors_in

aten = torch.ops.aten
_DEVICES = ("cpu", "cuda")
#: In-place ops whose functional twin is not the same name less the underscore.
_TWINS = {
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.normal_.default: aten.normal_functional.default,
    aten.pow_.Scalar: aten.pow.Tensor_Scalar,
    aten.pow_.Tensor: aten.pow.Tensor_Tensor,
    aten.floor_divide_.Tensor: aten.floor_divide.default,
    aten.transpose_.default: aten.transpose.int,
    aten.masked_fill_.Tensor: aten.masked_fill.Tensor,
}


def unsupported_kind(tensor: torch.Tensor) -> str | None:
    """What keeps warmfuse from holding a fake tensor, if anything does."""
    if type(tensor) is not FakeTensor:
        return f"a {type(tensor).__name__}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a sparse or nested tensor"
    if obstacle := gpu.obstacle(tensor.device):
        return obstacle
    if tensor.dtype not in lowering.DTYPES:
        return f"a tensor of {tensor.dtype}"
    if tensor.dim() > max_rank:
        return f"a tensor of more than {max_rank} dimensions"
    return "a negated view" if tensor.is_neg() else None


class Tracer(TorchDispatchMode):
    """Runs below autocast and with autograd left out, so that it sees casts, and composite ops whole.

    It changes the memory only by the effects that it hands to `Repeats`.
    """

    def __init__(self, fake_mode: FakeTensorMode, outer: Outer, memory: Memory, strict: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake_mode = fake_mode
        self._outer = outer
        self._memory = memory
        self._strict = strict
        #: By the id of a fake tensor, which is kept alive beside it.
        self._places: dict[int, tuple[torch.Tensor, Place]] = {}
        self._decomposing: list[OpOverload] = []
        self._repeats = Repeats(fake_mode)
        self._forward_grad = True
        self._newest: Any = None
        self._views_off = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
        self._foretold: tuple[str | None, Any] = (None, None)

    def trace(self, function: Callable[[], Any], op: str | None, example: Any) -> Any:
        """If the first op that `function` runs has the name `op`, its result is like `example`."""
        self._foretold = (op, example)
        self._forward_grad = torch._C._is_fwd_grad_enabled()
        self._newest = None
        views = torch._C._ExcludeDispatchKeyGuard(self._views_off)
        with torch._C._AutoDispatchBelowAutograd(), views, self._fake_mode, self:
            return function()

    def fake_like(self, example: torch.Tensor) -> torch.Tensor:
        return self._repeats.fake_like(example)

    def knows(self, tensor: Any) -> bool:
        return id(tensor) in self._places

    def place_of(self, tensor: torch.Tensor) -> Place:
        if not self.knows(tensor):
            raise Lacking("a tensor that is made outside ATen, or for PyTorch's backward pass")
        return self._places[id(tensor)][1]

    def bind(self, tensor: torch.Tensor, place: Place) -> None:
        self._places[id(tensor)] = (tensor, place)
        self._newest = tensor if isinstance(place, Root) else None

    def value_like(self, tensor: torch.Tensor) -> Value:
        try:
            shape = tuple(self._outer.number(size) for size in tensor.shape)
        except Lacking:
            if not free_unbacked_symbols(tensor.shape):
                raise
            shape = None
        return Value(tensor.dtype, tensor.device, shape, needs_grad=False)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in lowering.QUERIES:
            return op(*args, **kwargs)
        (name, example), self._foretold = self._foretold, (None, None)
        if self._forward_grad and not torch._C._is_fwd_grad_enabled():  # As only `Function.forward` has it.
            raise Lacking("a custom autograd.Function")
        if op in (aten.detach.default, aten.lift_fresh.default):
            self._repeats.forbid()
        if op is aten.detach.default and args[0] is self._newest and not self.place_of(args[0]).value.needs_grad:
            # A factory function returns an alias of its result if someone else holds that, as this class does.
            alias = op(args[0])
            self.bind(alias, self.place_of(args[0]))
            return alias
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if kwargs.get("generator") is not None or any(isinstance(arg, torch.Generator) for arg in args):
            raise Lacking(f"{op} with a generator")
        with torch.overrides.enable_reentrant_dispatch():  # Below autocast, it seems to be off.
            casts = [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in _DEVICES]
        example = example if name == op.overloadpacket.__name__ and len(op._schema.returns) == 1 else None
        context = (op, torch.is_grad_enabled(), *casts, *kwargs)
        return self._repeats.trace(
            context, [*args, *kwargs.values()], lambda: self._trace_op(op, args, kwargs, example)
        )

    def _trace_op(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], example: Any) -> Any:
        given = lowering.arguments(op, args, kwargs)
        found = lowering.find(op, given)
        if found and found.slow and not self._strict:
            raise Lacking(f"{op}, which is faster there,")
        if found and not (found.cast_in_parts and args[0].dtype.itemsize == 2 and lowering.is_under_autocast(args[0])):
            result = (found.fake or op)(*args, **kwargs) if example is None else self.fake_like(example)
            self._record(op, found, args, kwargs, given, result)
            return result
        if op in self._decomposing:
            raise Lacking(str(op))
        self._decomposing.append(op)
        try:
            return self._decompose(op, args, kwargs)
        finally:
            self._decomposing.pop()

    def _constant(self, data: torch.Tensor) -> torch.Tensor:
        fake: torch.Tensor = aten.lift_fresh.default(data)
        if kind := unsupported_kind(fake):
            raise Lacking(kind)
        self.bind(fake, self._memory.constant(self.value_like(fake), getattr(data, "constant", data)))
        return fake

    def _operands(self, given: Sequence[Any], grad: bool) -> list[Any]:
        def operand(arg: Any) -> Any:
            if isinstance(arg, torch.Tensor):
                return self._memory.read(self.place_of(arg), grad)
            if isinstance(arg, (list, tuple)):
                return [operand(item) for item in arg]
            if isinstance(arg, complex):
                raise Lacking("a complex number")
            return self._outer.number(arg)

        return [operand(arg) for arg in given]

    def _record(
        self,
        op: OpOverload,
        found: lowering.Lowering,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        given: list[Any],
        result: Any,
    ) -> None:
        tensors = leaves_of(result)[: 1 if found.first_only else None]
        if kind := next(filter(None, map(unsupported_kind, tensors)), None):
            raise Lacking(f"{op} giving {kind}")
        if found.counts:
            self._repeats.forbid()
        like = [self.value_like(tensor) for tensor in tensors]
        grad = torch.is_grad_enabled()
        if op.is_view:
            op_args = tree_map(self._outer.number, list(args[1:]))
            bound = functools.partial(op, **kwargs) if kwargs else op
            rest, tracked = self._operands(given[1:], grad), grad and op is not aten.detach.default
            view = View(self.place_of(args[0]), bound, op_args, found, rest, tracked, like[0])
            self._repeats.do(self._take_view, view, args[0], result)
            return
        if not found.reads:
            given = [None if isinstance(arg, torch.Tensor) else arg for arg in given]
        promotes = like[0].dtype == torch.float64 and torch.Tag.pointwise in op.tags
        compute = functools.partial(self._compute, found, like, list(map(order_of, tensors)), grad, promotes)
        self._repeats.do(compute, given, tensors)

    def _take_view(self, like: View, parent: torch.Tensor, result: torch.Tensor) -> None:
        view = View(self.place_of(parent), like.op, like.op_args, like.lowering, like.args, like.tracked, like.value)
        self.bind(result, view)

    def _compute(
        self,
        found: lowering.Lowering,
        like: Sequence[Value],
        orders: Sequence[Order],
        grad: bool,
        promotes: bool,
        given: Sequence[Any],
        results: Sequence[torch.Tensor],
    ) -> None:
        operands = self._operands(given, grad)
        values = self._memory.compute(found, self._promoted(operands) if promotes else operands, like, grad)
        if found.sparse and values[0].needs_grad:
            raise Lacking(f"the sparse gradient of {found.name}")
        for tensor, value, order in zip(results, values, orders, strict=True):
            self.bind(tensor, Root(value, order))

    def _promoted(self, operands: list[Any]) -> list[Any]:
        """Warmfuse would compute on integers alone in float32, where PyTorch's default dtype is float64."""
        if any(isinstance(each, Value) and each.dtype.is_floating_point for each in operands):
            return operands

        def widened(value: Value) -> Value:
            like = Value(torch.float64, value.device, value.shape, needs_grad=False)
            return self._memory.compute(lowering.RESHAPE, [value], [like], tracked=False)[0]

        return [widened(each) if isinstance(each, Value) else each for each in operands]

    def _decompose(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        composite = op.decompose if op._can_decompose() else None
        # Autocast applies to the parts of a composite op unless it has applied to the whole.
        on_gpu = any(isinstance(leaf, torch.Tensor) and leaf.device.type == "cuda" for leaf in leaves_of(args))
        autocast = torch._C.DispatchKey.AutocastCUDA if on_gpu else torch._C.DispatchKey.AutocastCPU
        casts = composite is not None and not op.has_kernel_for_dispatch_key(autocast)
        for function in filter(None, (lowering.own_decomposition(op), composite)):
            with self, torch.overrides.enable_reentrant_dispatch() if casts else contextlib.nullcontext():
                result = function(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if twin := _functional_twin(op):
            return self._in_place(op, twin, args, kwargs)
        parts = lowering.pytorch_decomposition(op)
        if parts is None:
            raise Lacking(str(op))
        with self:
            result = parts(*args, **kwargs)
        if result is NotImplemented:
            raise Lacking(str(op))
        if not lowering.has_checked_gradient(op) and torch.is_grad_enabled():
            self._repeats.do(self._refuse_gradients, op, tensors_in([result, *_changed(op, args)]))
        if op.namespace == "prims" or any(each.alias_info for each in op._schema.returns):
            return result
        return self._as_the_op_returns(op, result, args, kwargs)

    def _refuse_gradients(self, op: OpOverload, tensors: Sequence[torch.Tensor]) -> None:
        if any(value.needs_grad for value in self._operands(tensors, grad=True)):
            raise Lacking(f"the gradient of {op}")

    def _as_the_op_returns(self, op: OpOverload, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A decomposition has the op's values, but may return a view, or other strides."""
        expected = op(*args, **kwargs)
        for fresh, part in zip(leaves_of(expected), leaves_of(result), strict=True):
            if isinstance(fresh, torch.Tensor):
                if kind := unsupported_kind(fresh):
                    raise Lacking(f"{op} giving {kind}")
                like, orders, grad = [self.value_like(fresh)], [order_of(fresh)], torch.is_grad_enabled()
                self._repeats.do(self._compute, lowering.RESHAPE, like, orders, grad, False, [part], [fresh])
        return expected

    def _in_place(self, op: OpOverload, twin: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        target = args[0]
        # The twin need not have the same defaults.
        rest = [each for each in op._schema.arguments[len(args) :] if not each.kwarg_only and each.name not in kwargs]
        args = [*args, *(each.default_value for each in rest)]
        with self:
            result = twin(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            op(*args, **kwargs)
            self._repeats.forget()
            self.bind(target, self.place_of(result))
            return target
        self._repeats.do(self._write, self.value_like(target), torch.is_grad_enabled(), target, result)
        if getattr(target, "constant", None) is not None:
            op(*args, **kwargs)  # Fake tensors know the elements of small constants, which have now changed.
        return target

    def _write(self, like: Value, grad: bool, target: torch.Tensor, new: torch.Tensor) -> None:
        (value,) = self._operands([new], grad)
        (value,) = self._memory.compute(lowering.RESHAPE, [value], [like], grad)
        self._memory.write(self.place_of(target), value, grad)


def _changed(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    return [
        arg
        for arg, each in zip(args, op._schema.arguments, strict=False)
        if each.alias_info and each.alias_info.is_write
    ]


@functools.cache
def _functional_twin(op: OpOverload) -> OpOverload | None:
    """For an op that changes its first argument, the op that returns the new value instead."""
    if op in _TWINS:
        return _TWINS[op]
    name = op.overloadpacket.__name__
    if (
        op.namespace != "aten"
        or not name.endswith("_")
        or not isinstance(op._schema.arguments[0].type, torch.TensorType)
    ):
        return None
    twin: OpOverload | None = getattr(getattr(aten, name[:-1], None), op._overloadname, None)
    same = twin is not None and [str(a.type) for a in twin._schema.arguments] == [
        str(a.type) for a in op._schema.arguments
    ]
    return twin if same else None
