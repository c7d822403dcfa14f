"""The table that the other modules of this package fill."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

import warmfuse as wf
from warmfuse._core import torch_bridge

aten = torch.ops.aten
_F = TypeVar("_F", bound=Callable[..., Any])
Op = OpOverload | OpOverloadPacket

DTYPES = {
    torch.bool: wf.bool,
    torch.uint8: wf.uint8,
    torch.int32: wf.int32,
    torch.int64: wf.int64,
    torch.float16: wf.float16,
    torch.bfloat16: wf.bfloat16,
    torch.float32: wf.float32,
    torch.float64: wf.float64,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_HALVES = (wf.float16, wf.bfloat16)


#: These say where and how a result is stored, which the fake result tells as well.
_STORAGE_ARGUMENTS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}


def arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments in the order of the schema, with its defaults, as lowerings take them."""
    return [
        args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(op._schema.arguments)
        if parameter.name not in _STORAGE_ARGUMENTS
    ]


#: PyTorch differentiates only their twins.
_DIFFERENTIABLE_IN_PLACE = {aten.copy.default: aten.copy_.default, aten.normal_functional.default: aten.normal_.default}


def _call(op: OpOverload, args: list[Any], dtype: torch.dtype, shape: list[int], device: torch.device) -> Any:
    names = [parameter.name for parameter in op._schema.arguments]
    given = dict(zip((name for name in names if name not in _STORAGE_ARGUMENTS), args, strict=True))
    if given.get("self", 0) is None:  # As the lowering does not read it.
        given["self"] = torch.empty(shape, device=device)
    if op in _DIFFERENTIABLE_IN_PLACE:
        op, given["self"] = _DIFFERENTIABLE_IN_PLACE[op], given["self"].clone()
    return op(**given, **{name: value for name, value in [("dtype", dtype), ("device", device)] if name in names})


class Out(NamedTuple):
    """What PyTorch says of an op's first result."""

    dtype: wf.DType
    shape: list[int]


@dataclasses.dataclass(frozen=True)
class Lowering:
    """An ATen op in warmfuse's. The caller converts the results to the dtypes that PyTorch expects."""

    name: str
    #: Takes the op's arguments in the order of its schema, less those about storage such as `dtype`.
    function: Callable[..., Any]
    #: The same in PyTorch, from a list of those arguments and the first result's dtype, shape and device.
    eager: Callable[[list[Any], torch.dtype, list[int], torch.device], Any]
    #: Whether `function` also takes `out`.
    takes_out: bool = False
    #: Whether it serves the same arguments, with fake tensors. If none does, the op is decomposed.
    when: Callable[..., Any] | None = None
    #: Gives the fake results in place of the op, from the same arguments.
    fake: Callable[..., Any] | None = None
    random: bool = False
    #: Whether each of its floats may be a tensor of no dimensions, which can change without a new recording.
    takes_tensors: bool = False
    #: If not, it gets None for each tensor, as it needs no more of them than `out` tells.
    reads: bool = True
    #: Whether the size of its result depends on the elements, so that it cannot be replayed.
    counts: bool = False
    #: Whether PyTorch's gradient of it is a sparse tensor, which only PyTorch can give.
    sparse: bool = False
    #: Whether autocast may pass the op by, and then widen a 16-bit operand of one of its parts.
    cast_in_parts: bool = False
    #: Whether it gives only the first result. The others are for PyTorch's own backward pass.
    first_only: bool = False
    #: Whether PyTorch's own kernel is much faster, so that only the strict back end uses this.
    slow: bool = False

    def apply(self, args: Sequence[Any], out: Out) -> Any:
        return self.function(*args, out=out) if self.takes_out else self.function(*args)


_LOWERINGS: dict[OpOverload, list[Lowering]] = {}
#: These register other libraries' ops, by name, since such an op exists only once its library has been imported.
_CUSTOM_OPS: dict[str, Callable[[OpOverload], Any]] = {}
#: ATen ops in terms of others, where PyTorch's own decomposition is missing or goes by `as_strided`.
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}


def _overloads(ops: Sequence[Op]) -> list[OpOverload]:
    """A packet stands for those of its overloads that the dispatcher knows, and that change no argument."""
    found: list[OpOverload] = []
    for op in ops:
        if isinstance(op, OpOverload):
            found.append(op)
            continue
        overloads = (getattr(op, name) for name in op.overloads())
        found += [
            each for each in overloads if torch._C._dispatch_has_kernel(each.name()) and not each._schema.is_mutable
        ]
    return found


def lowers(
    *ops: Op, when: Callable[..., Any] | None = None, fake: Callable[..., Any] | None = None, **traits: bool
) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        takes_out = inspect.isfunction(function) and "out" in inspect.getargs(function.__code__).args
        for op in _overloads(ops):
            _LOWERINGS.setdefault(op, []).append(
                Lowering(str(op), function, functools.partial(_call, op), takes_out, when, fake, **traits)
            )
        return function

    return register


def lowers_custom(name: str, **options: Any) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        _CUSTOM_OPS[name] = lambda op: lowers(op, **options)(function)
        return function

    return register


def decomposes(*ops: Op) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        DECOMPOSITIONS.update(dict.fromkeys(_overloads(ops), function))
        return function

    return register


def find(op: OpOverload, args: Sequence[Any]) -> Lowering | None:
    if op not in _LOWERINGS and op.name() in _CUSTOM_OPS:
        _CUSTOM_OPS[op.name()](op)
    return next((each for each in _LOWERINGS.get(op, ()) if each.when is None or each.when(*args)), None)


def is_under_autocast(tensor: torch.Tensor) -> bool:
    with torch.overrides.enable_reentrant_dispatch():  # Below autocast, it seems to be off.
        return torch.is_autocast_enabled(tensor.device.type)


sliced = wf.Tensor._slice
require = torch_bridge.require


def is_real(x: torch.Tensor, *_: Any) -> bool:
    return x.is_floating_point()


def expect(condition: bool) -> None:
    """The call is then made in PyTorch, which says what is wrong."""
    if not condition:
        raise ValueError("an argument is out of range")


def flattened(x: wf.Tensor) -> wf.Tensor:
    return wf.reshape(x, [math.prod(x.shape)])


def widened(x: wf.Tensor) -> wf.Tensor:
    """In float32 if it has 16 bits, so that a formula of several ops rounds once, as PyTorch's kernels do."""
    return x.to(wf.float32) if x.dtype in _HALVES else x


def widened_as(x: wf.Tensor | float, out: Out) -> wf.Tensor:
    """An operand in the dtype in which the result is computed. It is not rounded to 16 bits on the way."""
    dtype = wf.float32 if out.dtype in _HALVES else out.dtype
    return x.to(dtype) if isinstance(x, wf.Tensor) else wf.full([], x, dtype=dtype)


def with_zero_gradient(result: wf.Tensor, x: wf.Tensor) -> wf.Tensor:
    """`result`, which does not depend on `x`, but gives it a gradient of zeros where it would get none."""
    if not x.requires_grad:
        return result
    return wf.where(wf.zeros([], dtype=wf.bool), x.to(result.dtype), result)


def carrier(x: wf.Tensor, at: wf.Tensor) -> wf.Tensor:
    """Zeros that pass their gradient on to `x` where `at` holds and `x` is finite. Adding them changes no bit."""
    x = wf.where(at & wf.isfinite(x), x, 0)
    return -(x.detach() - x)


def with_infinite_slope(result: wf.Tensor, x: wf.Tensor, at: wf.Tensor, factor: float = 1) -> wf.Tensor:
    """`result`, with `factor` times infinity added to its slope by `x` where `at` holds."""
    if not x.requires_grad:
        return result
    return result + wf.where(at, wf.sqrt(carrier(x, at) + ~at) * factor, 0)
