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
from torch.utils._pytree import tree_leaves, tree_map

from warmfuse.torch_backend import gpu, lowering
from warmfuse.torch_backend.memory import Memory, Place, Root, View, order_of
from warmfuse.torch_backend.outer import Lacking, Outer
from warmfuse.torch_backend.segment import Value

aten = torch.ops.aten
_MAX_RANK = 8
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
    if tensor.dim() > _MAX_RANK:
        return f"a tensor of more than {_MAX_RANK} dimensions"
    return "a negated view" if tensor.is_neg() else None


class Tracer(TorchDispatchMode):
    """Runs below autocast and with autograd left out, so that it sees casts, and composite ops whole."""

    def __init__(self, fake_mode: FakeTensorMode, outer: Outer, memory: Memory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake_mode = fake_mode
        self._outer = outer
        self._memory = memory
        #: By the id of a fake tensor, which is kept alive beside it.
        self._places: dict[int, tuple[torch.Tensor, Place]] = {}
        self._decomposing: list[OpOverload] = []
        self._forward_grad = True
        self._newest: Any = None

    def trace(self, function: Callable[[], Any]) -> Any:
        self._forward_grad = torch._C._is_fwd_grad_enabled()
        self._newest = None
        views = torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView))
        with torch._C._AutoDispatchBelowAutograd(), views, self._fake_mode, self:
            return function()

    def place_of(self, tensor: torch.Tensor) -> Place:
        if id(tensor) not in self._places:
            raise Lacking("a tensor made outside ATen")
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
        if self._forward_grad and not torch._C._is_fwd_grad_enabled():  # As only `Function.forward` has it.
            raise Lacking("a custom autograd.Function")
        if op is aten.detach.default and args[0] is self._newest and not self.place_of(args[0]).value.needs_grad:
            # A factory function returns an alias of its result if someone else holds that, as this class does.
            alias = op(args[0])
            self.bind(alias, self.place_of(args[0]))
            return alias
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if kwargs.get("generator") is not None:
            raise Lacking(f"{op} with a generator")
        given = lowering.arguments(op, args, kwargs)
        found = lowering.find(op, given)
        if found and not (found.cast_in_parts and _is_narrow_under_autocast(args[0])):
            return self._record(op, found, args, kwargs, given)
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

    def _operands(self, given: Sequence[Any]) -> list[Any]:
        def operand(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return [operand(item) for item in arg]
            if isinstance(arg, torch.Tensor):
                return self._memory.read(self.place_of(arg), torch.is_grad_enabled())
            if isinstance(arg, complex):
                raise Lacking("a complex number")
            return self._outer.number(arg)

        return [operand(arg) for arg in given]

    def _record(
        self, op: OpOverload, found: lowering.Lowering, args: Sequence[Any], kwargs: dict[str, Any], given: list[Any]
    ) -> Any:
        result = op(*args, **kwargs)
        tensors = tree_leaves(result)
        if kind := next(filter(None, map(unsupported_kind, tensors)), None):
            raise Lacking(f"{op} giving {kind}")
        like = [self.value_like(tensor) for tensor in tensors]
        tracked = torch.is_grad_enabled() and op is not aten.detach.default
        if op.is_view:
            op_args = tree_map(self._outer.number, list(args[1:]))
            bound = functools.partial(op, **kwargs) if kwargs else op
            view = View(self.place_of(args[0]), bound, op_args, found, self._operands(given[1:]), tracked, like[0])
            self.bind(result, view)
            return result
        if not found.reads:
            given = [None if isinstance(arg, torch.Tensor) else arg for arg in given]
        operands = self._operands(given)
        if torch.Tag.pointwise in op.tags and like[0].dtype == torch.float64:
            operands = self._promoted(operands)
        values = self._memory.compute(found, operands, like, tracked)
        if found.sparse and values[0].needs_grad:
            raise Lacking(f"the sparse gradient of {op}")
        for tensor, value in zip(tensors, values, strict=True):
            self.bind(tensor, Root(value, order_of(tensor)))
        return result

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
        on_gpu = any(isinstance(leaf, torch.Tensor) and leaf.device.type == "cuda" for leaf in tree_leaves(args))
        autocast = torch._C.DispatchKey.AutocastCUDA if on_gpu else torch._C.DispatchKey.AutocastCPU
        casts = composite is not None and not op.has_kernel_for_dispatch_key(autocast)
        for function in filter(None, (lowering.DECOMPOSITIONS.get(op), composite)):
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
        if not lowering.has_checked_gradient(op) and self._gives_gradients([result, *_changed(op, args)]):
            raise Lacking(f"the gradient of {op}")
        if op.namespace == "prims" or any(each.alias_info for each in op._schema.returns):
            return result
        return self._as_the_op_returns(op, result, args, kwargs)

    def _gives_gradients(self, tree: Any) -> bool:
        tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
        return torch.is_grad_enabled() and any(value.needs_grad for value in self._operands(tensors))

    def _as_the_op_returns(self, op: OpOverload, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A decomposition has the op's values, but may return a view, or other strides."""
        expected = op(*args, **kwargs)
        for fresh, part in zip(tree_leaves(expected), tree_leaves(result), strict=True):
            if isinstance(fresh, torch.Tensor):
                if kind := unsupported_kind(fresh):
                    raise Lacking(f"{op} giving {kind}")
                like = [self.value_like(fresh)]
                (value,) = self._memory.compute(lowering.RESHAPE, self._operands([part]), like, torch.is_grad_enabled())
                self.bind(fresh, Root(value, order_of(fresh)))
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
            self.bind(target, self.place_of(result))
            return target
        tracked = torch.is_grad_enabled()
        (value,) = self._memory.compute(lowering.RESHAPE, self._operands([result]), [self.value_like(target)], tracked)
        self._memory.write(self.place_of(target), value, tracked)
        if getattr(target, "constant", None) is not None:
            op(*args, **kwargs)  # Fake tensors know the elements of small constants, which have now changed.
        return target


def _is_narrow_under_autocast(tensor: torch.Tensor) -> bool:
    with torch.overrides.enable_reentrant_dispatch():  # Below autocast, it seems to be off.
        return tensor.dtype.itemsize == 2 and torch.is_autocast_enabled(tensor.device.type)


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
