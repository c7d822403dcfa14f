"""An op that comes again with like arguments, as in each layer of a model, is not traced again.

PyTorch takes long to find the shape of a result, and longer to decompose an op. What the tracer does in the end is a
few effects on fake tensors. Those are kept, and done again on other tensors.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from warmfuse.torch_backend.outer import Symbolic
from warmfuse.torch_backend.trees import tensors_in

Effect = tuple[Callable[..., None], Sequence[Any]]
_PLAIN = (bool, int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Unique(Exception):
    """More of an argument matters than a key can tell."""


@dataclasses.dataclass
class _Traced:
    operands: list[torch.Tensor]
    effects: list[Effect]
    result: Any


class Repeats:
    def __init__(self, fake_mode: FakeTensorMode) -> None:
        self._fake_mode = fake_mode
        self._traced: dict[Hashable, _Traced] = {}
        #: Those of the ops that are being traced. None stands for one that cannot be done again.
        self._effects: list[Effect | None] = []
        #: Tensors on the meta device, by their layouts.
        self._blanks: dict[Hashable, torch.Tensor] = {}

    def fake_like(self, tensor: Any) -> FakeTensor:
        """A new tensor with the same dtype, device, shape and strides."""
        layout = _layout_of(tensor)
        if layout not in self._blanks:
            shape, strides = tensor.shape, tensor.stride()
            with torch._C._DisableTorchDispatch():
                self._blanks[layout] = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
        return FakeTensor(self._fake_mode, self._blanks[layout], tensor.fake_device)

    def do(self, effect: Callable[..., None], *args: Any) -> None:
        """All tensors that `effect` works on are among `args`."""
        self._effects.append((effect, args))
        effect(*args)

    def forbid(self) -> None:
        """The ops that are being traced have done something other than an effect."""
        self._effects.append(None)

    def forget(self) -> None:
        """The shape or the strides of a tensor have changed."""
        self.forbid()
        self._traced.clear()

    def trace(self, context: Hashable, args: Sequence[Any], trace: Callable[[], Any]) -> Any:
        """What `trace` returns and does. It depends only on `context`, and on `args` less their tensors' elements."""
        operands: dict[int, torch.Tensor] = {}
        try:
            key = (context, _key_of(args, operands))
        except _Unique:
            self.forbid()
            return trace()
        if traced := self._traced.get(key):
            return self._repeat(traced, list(operands.values()))
        start = len(self._effects)
        result = trace()
        effects = self._effects[start:]
        if None not in effects and all(each.constant is None for each in tensors_in(result)):
            self._traced[key] = _Traced(list(operands.values()), list(filter(None, effects)), result)
        return result

    def _repeat(self, traced: _Traced, operands: list[torch.Tensor]) -> Any:
        twins = dict(zip(map(id, traced.operands), operands, strict=True))

        def twin_of(arg: Any) -> Any:
            if isinstance(arg, (list, tuple)):
                return type(arg)(map(twin_of, arg))
            if type(arg) is not FakeTensor:
                return arg
            if id(arg) not in twins:
                twins[id(arg)] = self.fake_like(arg)
            return twins[id(arg)]

        for effect, args in traced.effects:
            self.do(effect, *map(twin_of, args))
        return twin_of(traced.result)


def _layout_of(tensor: Any) -> Hashable:
    return tensor.dtype, *[size if type(size) is int else size.node.expr for size in (*tensor.shape, *tensor.stride())]


def _key_of(arg: Any, operands: dict[int, torch.Tensor]) -> Any:
    """Adds the tensors in `arg` to `operands`, by their ids."""
    kind = type(arg)
    if kind in _PLAIN:
        return kind, arg
    if kind is FakeTensor and arg.constant is None:
        if id(arg) in operands:
            return list(operands).index(id(arg))
        operands[id(arg)] = arg
        return arg.fake_device, _layout_of(arg)
    if isinstance(arg, (list, tuple)):
        return tuple([_key_of(item, operands) for item in arg])
    if kind is float:
        return arg.hex()  # 0.0 equals -0.0, and NaN nothing.
    if isinstance(arg, Symbolic):
        return kind, arg.node.expr
    raise _Unique
