"""Reads the pickle of one of PyTorch's files. Unless that is trusted, it runs no code and takes bounded memory."""

import collections
import functools
import math
import pickle
from collections.abc import Callable, Sequence, Sized
from typing import IO, Any

from ._core import Device, DType, Size, Tensor, max_rank
from ._creation import arange, full, zeros
from .nn import Parameter

STORAGES = {
    DType.bool: "BoolStorage",
    DType.uint8: "ByteStorage",
    DType.int32: "IntStorage",
    DType.int64: "LongStorage",
    DType.float16: "HalfStorage",
    DType.bfloat16: "BFloat16Storage",
    DType.float32: "FloatStorage",
    DType.float64: "DoubleStorage",
}
NARROW = {"CharStorage": "b", "ShortStorage": "h"}  # These load as int32.
_MOST_NESTING, _MOST_TUPLES = 100, 10_000_000  # Hashing a tuple visits all that it holds, on the C stack.
_ITEM_BYTES = 64  # Of a set or a dict.


class Untrusted(pickle.UnpicklingError):
    """The file is whole, and `weights_only` refuses it."""


def expect(value: object, kinds: type | tuple[type, ...], role: str) -> None:
    """A pickle can put any value anywhere, and even to print a list or to go through a tensor may take for ever."""
    if not isinstance(value, kinds):
        raise ValueError(f"it is damaged: it has a {type(value).__name__} as {role}")


def _encoded(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


def _size(sizes: Sequence[int]) -> Size:
    for size in sizes:
        expect(size, int, "a size")
    return Size(sizes)


#: What a file may call without being trusted, beside the makers of tensors, and what it may pass to each.
_HARMLESS: dict[str, tuple[Callable[..., object], tuple[type, ...]]] = {
    "torch.device": (Device, (str, int)),
    "torch.Size": (_size, (tuple, list)),
    "collections.OrderedDict": (collections.OrderedDict, (list,)),
    "collections.Counter": (collections.Counter, (dict,)),
    "_codecs.encode": (_encoded, (str,)),
    "__builtin__.bytes": (bytes, ()),
    "__builtin__.set": (set, (list,)),
    "__builtin__.complex": (complex, (float,)),
    "builtins.set": (set, (list,)),
    "builtins.complex": (complex, (float,)),
}

_STEPS: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch


class Unpickler(pickle._Unpickler):
    """The one in Python, since the one in C allocates whatever a file declares, and its steps cannot be checked."""

    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, file: IO[bytes], allowance: int | None, elements: Callable[..., Tensor | None]) -> None:
        """`allowance` is the bytes that it may fill with copies of what the file holds; None if that is trusted."""
        super().__init__(file, encoding="utf-8")
        self._allowance, self._spent, self._elements = allowance, 0, elements
        self._tuples: dict[int, tuple[object, int, int]] = {}  # Each stays alive, with its depth and its count.
        if allowance is not None:
            vars(self)["dispatch"] = _CHECKED_STEPS

    def _spend(self, size: int) -> None:
        self._spent += size
        if self._allowance is not None and self._spent > self._allowance:
            raise ValueError(
                f"its values overlap or repeat so much that they take over {self._allowance >> 20} MiB. "
                "If you trust the file, pass weights_only=False"
            )

    def _strided(self, elements: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        if 0 in shape:
            return zeros(shape, dtype=elements.dtype, device=elements.device)
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if min([offset, *shape, *strides]) < 0 or last >= len(elements):
            raise ValueError(f"a tensor of {list(shape)} reaches outside its {len(elements)} elements")
        stored = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
        if all(
            size == 1 or stride == math.prod(stored[i + 1 :])
            for i, (size, stride) in enumerate(zip(stored, strides, strict=True))
        ):
            found = elements.narrow(0, offset, math.prod(stored)).view(stored)
        else:
            self._spend(math.prod(stored) * (elements.dtype.itemsize + DType.int64.itemsize))
            places = full((), offset, device=elements.device)
            for size, stride in zip(stored, strides, strict=True):
                places = places.unsqueeze(-1) + arange(size, device=elements.device) * stride
            found = elements.index_select(0, places.flatten()).view(stored)
        return found if stored == list(shape) else found.expand(shape)

    def _tensor(self, elements: Any, offset: Any, shape: Any, strides: Any, tracked: Any = False, *rest: Any) -> Any:
        expect(elements, (Tensor, type(None)), "a tensor's elements")
        expect(tracked, bool, "requires_grad")
        for numbers in (shape, strides):
            expect(numbers, (tuple, list), "a tensor's sizes or strides")
        if not len(shape) == len(strides) <= max_rank:
            raise ValueError(f"a tensor has {len(shape)} sizes and {len(strides)} strides; the most is {max_rank}")
        for number in (offset, *shape, *strides):
            expect(number, int, "a tensor's offset, size or stride")
            if number.bit_length() > 63:
                raise ValueError("it is damaged: a tensor's offset, size or stride takes more than 64 bits")
        if len(rest) > 1 and rest[1]:
            raise ValueError("a tensor is marked as negated or conjugated; call resolve_neg() before saving it")
        if elements is None:
            return None
        return self._strided(elements, offset, shape, strides).detach().requires_grad_(tracked)

    def _parameter(self, data: Any, requires_grad: Any, hooks: object, state: object = None) -> Any:
        expect(data, (Tensor, type(None)), "a parameter's data")
        expect(requires_grad, bool, "requires_grad")
        if data is None:
            return None
        self._spend(data.numel() * data.dtype.itemsize)
        parameter = Parameter(data.clone(), requires_grad)
        if isinstance(state, dict):
            parameter.__dict__ = state  # Not a copy: one that leads back to the parameter is filled later.
        return parameter

    def _call(self, name: str, *args: Any) -> object:
        make, kinds = _HARMLESS[name]
        for arg in args:
            expect(arg, kinds, f"an argument of {name}")
            if isinstance(arg, Sized):
                self._spend(len(arg) * (1 if isinstance(arg, str) else _ITEM_BYTES))
            for item in arg if make is collections.OrderedDict else ():  # As Python 2 pickled one.
                expect(item, (list, tuple), "an item of a dict")
        return make(*args)

    def check_build(self) -> None:
        if not isinstance(self.stack[-2], dict):  # A state dict has its versions so.
            raise ValueError(f"it sets attributes of a {type(self.stack[-2]).__name__}")
        expect(self.stack[-1], dict, "a dict's attributes")
        self._spend(len(self.stack[-1]) * _ITEM_BYTES)
        _STEPS[pickle.BUILD[0]](self)

    def check_operand(self, code: int, place: int | None, kind: type) -> None:
        """Without a `place` on the stack, it is what lies below the mark."""
        expect(self.metastack[-1][-1] if place is None else self.stack[place], kind, f"a {kind.__name__}")
        _STEPS[code](self)

    def check_tuple(self, step: Callable[[Any], None]) -> None:
        step(self)
        made = self.stack[-1]
        inner = [self._tuples[id(item)] for item in made if id(item) in self._tuples]
        depth, count = 1 + max((each[1] for each in inner), default=0), 1 + sum(each[2] for each in inner)
        if depth > _MOST_NESTING or count > _MOST_TUPLES:
            raise ValueError(f"its tuples are nested more than {_MOST_NESTING} deep, or hold over {_MOST_TUPLES} more")
        self._tuples[id(made)] = made, depth, count

    def refuse_bytearray(self) -> None:
        self.find_class("builtins", "bytearray")

    def refuse_object(self) -> None:
        raise ValueError("it is damaged: it makes an object of no class")

    def persistent_load(self, pid: Any) -> Any:
        expect(pid, tuple, "the name of a tensor's elements")
        if pid[0] != "storage" or any(pid[5:]):
            raise ValueError("it holds more than plain tensors; save a state_dict")
        for value, kind in zip(pid[1:5], (str, str, str, int), strict=False):
            expect(value, kind, "the type, key, device or count of a tensor's elements")
        return self._elements(*pid[1:5])

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in (*STORAGES.values(), *NARROW):
            return name
        if module == "torch" and name in DType.__members__:
            return DType[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return self._tensor
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return self._parameter
        if (whole := f"{module}.{name}") in _HARMLESS:
            # A pickle can do more with a class than call it, so it gets a function.
            is_checked = self._allowance is not None or module == "torch"
            return (lambda *args: self._call(whole, *args)) if is_checked else _HARMLESS[whole][0]
        if module.partition(".")[0] == "torch":
            raise ValueError(f"it holds a {whole:.200}, which warmfuse lacks; save a state_dict of dense tensors")
        if self._allowance is not None:
            if not vars(self)["read"](1):  # The name itself was cut short.
                raise EOFError
            raise Untrusted(
                f"it names {whole:.200}, and to load that could run any code. "
                "If you trust the file, pass weights_only=False"
            )
        return super().find_class(module, name)


_CHECKED_STEPS: dict[int, Callable[[Any], None]] = {
    **_STEPS,
    **{
        code: functools.partial(Unpickler.check_tuple, step=_STEPS[code])
        for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
    },
    **{
        code[0]: functools.partial(Unpickler.check_operand, code=code[0], place=place, kind=kind)
        for code, place, kind in [
            (pickle.REDUCE, -1, tuple),
            (pickle.SETITEM, -3, dict),
            (pickle.SETITEMS, None, dict),
            (pickle.ADDITEMS, None, set),
        ]
    },
    **dict.fromkeys(pickle.NEWOBJ + pickle.NEWOBJ_EX, Unpickler.refuse_object),
    pickle.BUILD[0]: Unpickler.check_build,
    pickle.BYTEARRAY8[0]: Unpickler.refuse_bytearray,
}
