"""The `_foreach` ops, which optimizers and gradient clipping use, as one op for each tensor of their lists."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

#: Those that are not the function of the same name, or take other arguments.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcdiv_": lambda x, a, b, value=1: x.addcdiv_(a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcmul_": lambda x, a, b, value=1: x.addcmul_(a, b, value=value),
    "maximum": lambda x, y: torch.maximum(x, _beside(x, y)),
    "maximum_": lambda x, y: x.copy_(torch.maximum(x.clone(), _beside(x, y))),
    "minimum": lambda x, y: torch.minimum(x, _beside(x, y)),
    "minimum_": lambda x, y: x.copy_(torch.minimum(x.clone(), _beside(x, y))),
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
}


def _beside(x: torch.Tensor, y: Any) -> torch.Tensor:
    return y if isinstance(y, torch.Tensor) else x.new_full((), y, dtype=torch.result_type(x, y))


@functools.cache
def one_by_one(op: OpOverload) -> Callable[..., Any] | None:
    """None for any other op, and for a form that reads its numbers from a tensor."""
    prefix, _, name = op.overloadpacket.__name__.partition("_foreach_")
    names = [argument.name for argument in op._schema.arguments]
    if op.namespace != "aten" or prefix or "out" in names or (op._overloadname == "Tensor" and "scalars" in names):
        return None
    changes = name.endswith("_")
    function = _FUNCTIONS.get(name) or getattr(torch.Tensor if changes else torch, name, None)
    if function is None:
        return None

    def decompose(*args: Any, **kwargs: Any) -> list[torch.Tensor] | None:
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        lists = (arg if isinstance(arg, list | tuple) else [arg] * count for arg in args)
        results = [function(*each, **kwargs) for each in zip(*lists, strict=True)]
        return None if changes else results

    return decompose
