"""The table that the other modules of this package fill."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

import warmfuse as wf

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
    #: Whether `function` also takes `out`.
    takes_out: bool = False
    #: Whether it serves the same arguments, with fake tensors. If none does, the op is decomposed.
    when: Callable[..., Any] | None = None
    random: bool = False
    #: If not, it gets None for each tensor, as it needs no more of them than `out` tells.
    reads: bool = True
    #: Whether the size of its result depends on the elements, so that it cannot be replayed.
    counts: bool = False

    def apply(self, args: Sequence[Any], out: Out) -> Any:
        return self.function(*args, out=out) if self.takes_out else self.function(*args)


_LOWERINGS: dict[OpOverload, list[Lowering]] = {}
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


def lowers(*ops: Op, when: Callable[..., Any] | None = None, **traits: bool) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        takes_out = inspect.isfunction(function) and "out" in inspect.signature(function).parameters
        for op in _overloads(ops):
            _LOWERINGS.setdefault(op, []).append(Lowering(str(op), function, takes_out, when, **traits))
        return function

    return register


def decomposes(*ops: Op) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        DECOMPOSITIONS.update(dict.fromkeys(_overloads(ops), function))
        return function

    return register


def find(op: OpOverload, args: Sequence[Any]) -> Lowering | None:
    return next((each for each in _LOWERINGS.get(op, ()) if each.when is None or each.when(*args)), None)


sliced = wf.Tensor._slice


def widened(x: wf.Tensor) -> wf.Tensor:
    """In float32 if it has 16 bits, so that a formula of several ops rounds once, as PyTorch's kernels do."""
    return x.to(wf.float32) if x.dtype in (wf.float16, wf.bfloat16) else x


def with_zero_gradient(result: wf.Tensor, x: wf.Tensor) -> wf.Tensor:
    """`result`, which does not depend on `x`, but gives it a gradient of zeros where it would get none."""
    if not x.requires_grad:
        return result
    return wf.where(wf.zeros([], dtype=wf.bool), x.to(result.dtype), result)
