"""`save` and `load`, on PyTorch's files: a zip of one pickle, and of the elements of the tensors that it names."""

import array
import collections
import contextlib
import functools
import io
import math
import os
import pickle
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from . import _core
from ._core import Device, DType, Error, Size, Tensor
from ._creation import arange, full, zeros
from ._modes import default_device
from .nn import Buffer, Parameter

__all__ = ["load", "save"]

File = str | os.PathLike[str] | IO[bytes]
Location = Device | str | Mapping[str, str] | Callable[[Tensor, str], Tensor | None] | None

_STORAGES = {
    DType.bool: "BoolStorage",
    DType.uint8: "ByteStorage",
    DType.int32: "IntStorage",
    DType.int64: "LongStorage",
    DType.float16: "HalfStorage",
    DType.bfloat16: "BFloat16Storage",
    DType.float32: "FloatStorage",
    DType.float64: "DoubleStorage",
}
_NARROW = {"CharStorage": "b", "ShortStorage": "h"}  # These load as int32.
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    StopIteration,
    AttributeError,
    MemoryError,
    OSError,
    OverflowError,
    RuntimeError,
    struct.error,
    pickle.PickleError,
    zipfile.BadZipFile,
    zlib.error,
)
_OLD_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, 2)  # Opens the files of PyTorch before 1.6, which are no zips.
_FREE_BYTES, _MOST_UNPACKING = 256 << 20, 100
_FREE_ELEMENTS, _MOST_OVERLAP = 16_000_000, 16
_MOST_NESTING, _MOST_TUPLES = 100, 10_000_000  # Hashing a tuple visits all that it holds, on the C stack.


class _Name:
    """Stands in a pickle for something of PyTorch's, which need not be installed."""

    def __init__(self, module: str, name: str) -> None:
        self.opcodes = pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def __call__(self) -> None:
        """The pickler takes only what can be called."""


class _Elements(NamedTuple):
    tensor: Tensor


class _Pickler(pickle._Pickler):
    """The one in Python, since the one in C would import what it names."""

    def __init__(self, file: IO[bytes], protocol: int) -> None:
        super().__init__(file, protocol)
        self.tensors: list[Tensor] = []

    def persistent_id(self, obj: object) -> object:
        if not isinstance(obj, _Elements):
            return None
        self.tensors.append(tensor := obj.tensor)
        kind = _Name("torch", _STORAGES[tensor.dtype])
        return "storage", kind, str(len(self.tensors) - 1), str(tensor.device), tensor.numel()

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        name = _Name("torch", obj.name) if isinstance(obj, DType) else obj
        if isinstance(name, _Name):
            vars(self)["write"](name.opcodes)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc, unused-ignore]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Device):
            return _Name("torch", "device"), (str(obj),)
        if isinstance(obj, Size):
            return _Name("torch", "Size"), (tuple(obj),)
        if type(obj) is Parameter:
            parts: tuple[object, ...] = (obj.detach(), obj.requires_grad, collections.OrderedDict())
            if vars(obj):
                return _Name("torch._utils", "_rebuild_parameter_with_state"), (*parts, vars(obj))
            return _Name("torch._utils", "_rebuild_parameter"), parts
        if type(obj) not in (Tensor, Buffer):
            return NotImplemented
        shape = tuple(obj.shape)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(obj.ndim))
        view: tuple[object, ...] = (
            _Elements(obj.detach()),
            0,
            shape,
            strides,
            obj.requires_grad,
            collections.OrderedDict(),
        )
        return _Name("torch._utils", "_rebuild_tensor_v2"), view


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole."""
    if os.path.exists(path) and not (os.path.isfile(path) and os.access(path, os.W_OK)):
        with open(path, "wb") as file:  # A pipe is written as it is, and a file that is read-only is refused.
            yield file
        return
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path), prefix=".warmfuse-") as folder:
        with open(draft := os.path.join(folder, "draft"), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            old = os.stat(path)
            for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                with contextlib.suppress(OSError):  # As far as this user may.
                    os.chown(draft, *owner)
            shutil.copymode(path, draft)
        os.replace(draft, path)


def save(obj: object, f: File, pickle_protocol: int = 2) -> None:
    """Saves tensors, and whatever else can be pickled, in a file that `torch.load` reads too. It writes atomically."""
    pickler = _Pickler(text := io.BytesIO(), pickle_protocol)
    pickler.dump(obj)
    target = replacing(os.path.realpath(f)) if isinstance(f, (str, os.PathLike)) else contextlib.nullcontext(f)
    with target as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", text.getvalue())
        archive.writestr("archive/byteorder", "little")
        for key, tensor in enumerate(pickler.tensors):
            archive.writestr(f"archive/data/{key}", tensor._bytes())
        archive.writestr("archive/version", "3\n")


def _strided(elements: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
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
    elif math.prod(stored) > _FREE_ELEMENTS + _MOST_OVERLAP * len(elements):
        raise ValueError(f"a tensor of {list(shape)} overlaps too much in its {len(elements)} elements")
    else:
        places = full((), offset, device=elements.device)
        for size, stride in zip(stored, strides, strict=True):
            places = places.unsqueeze(-1) + arange(size, device=elements.device) * stride
        found = elements.index_select(0, places.flatten()).view(stored)
    return found if stored == list(shape) else found.expand(shape)


def _tensor(elements: Tensor | None, offset: int, shape: Any, strides: Any, tracked: bool = False, *rest: Any) -> Any:
    if len(rest) > 1 and rest[1]:
        raise ValueError(f"a tensor is marked {rest[1]}; call resolve_neg() before saving it")
    return None if elements is None else _strided(elements, offset, shape, strides).detach().requires_grad_(tracked)


def _parameter(data: Tensor | None, requires_grad: bool, hooks: object, state: Any = None) -> Any:
    parameter = None if data is None else Parameter(data.clone(), requires_grad)
    if parameter is not None and isinstance(state, dict):
        parameter.__dict__ = state  # Not a copy: one that leads back to the parameter is filled later.
    return parameter


def _encoded(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


#: What a file may call without being trusted.
_HARMLESS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.device": Device,
    "torch.Size": Size,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "_codecs.encode": _encoded,
    "__builtin__.bytes": lambda: b"",
    "__builtin__.set": set,
    "__builtin__.complex": complex,
    "builtins.set": set,
    "builtins.complex": complex,
}


class _Untrusted(pickle.UnpicklingError):
    """The file is whole, and `weights_only` refuses it."""


_STEPS: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch


class _Unpickler(pickle._Unpickler):
    """The one in Python, since the one in C allocates whatever a file declares, and its steps cannot be checked."""

    stack: list[Any]

    def __init__(self, file: IO[bytes], weights_only: bool, elements: Callable[..., Tensor | None]) -> None:
        super().__init__(file, encoding="utf-8")
        self._weights_only, self._elements = weights_only, elements
        self._tuples: dict[int, tuple[object, int, int]] = {}  # Each stays alive, with its depth and its count.
        if weights_only:
            vars(self)["dispatch"] = _CHECKED_STEPS

    def check_build(self) -> None:
        if not isinstance(self.stack[-2], dict):  # A state dict has its versions so.
            raise ValueError(f"it sets attributes of a {type(self.stack[-2]).__name__}")
        _STEPS[pickle.BUILD[0]](self)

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

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "storage" or any(pid[5:]):
            raise ValueError("it holds more than plain tensors; save a state_dict")
        return self._elements(*pid[1:5])

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in (*_STORAGES.values(), *_NARROW):
            return name
        if module == "torch" and name in DType.__members__:
            return DType[name]
        if (make := _HARMLESS.get(f"{module}.{name}")) is not None:
            # A pickle can do more with a class than call it, so it gets a function.
            return (lambda *args: make(*args)) if self._weights_only or module.startswith("torch") else make
        if module.partition(".")[0] == "torch":
            raise ValueError(f"it holds a {module}.{name}, which warmfuse lacks; save a state_dict of dense tensors")
        if self._weights_only:
            if not vars(self)["read"](1):  # The name itself was cut short.
                raise EOFError
            raise _Untrusted(
                f"load: the file names {module}.{name}, and to load that could run any code. "
                "If you trust the file, pass weights_only=False"
            )
        return super().find_class(module, name)


_CHECKED_STEPS: dict[int, Callable[[Any], None]] = {
    **_STEPS,
    **{
        code: functools.partial(_Unpickler.check_tuple, step=_STEPS[code])
        for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
    },
    pickle.BUILD[0]: _Unpickler.check_build,
    pickle.BYTEARRAY8[0]: _Unpickler.refuse_bytearray,
}


def _item_size(kind: str) -> int:
    return array.array(_NARROW[kind]).itemsize if kind in _NARROW else _dtype_of(kind).itemsize


def _dtype_of(kind: str) -> DType:
    return next(dtype for dtype, name in _STORAGES.items() if name == kind)


def _placed(data: bytes, kind: str, location: str, count: int, target: Location) -> Tensor:
    if len(data) != count * _item_size(kind):
        raise ValueError(f"it has {len(data)} bytes for {count} elements of a {kind}")
    with default_device("cpu"):
        if kind in _NARROW:
            elements = _core.from_bytes(
                array.array("i", array.array(_NARROW[kind], data)).tobytes(), [count], DType.int32
            )
        else:
            elements = _core.from_bytes(data, [count], _dtype_of(kind))
    if callable(target):
        moved = target(elements, location)
        return elements.to(location) if moved is None else moved
    return elements.to(target.get(location, location) if isinstance(target, Mapping) else target or location)


def _reader(data_of: Callable[[str], bytes], target: Location) -> Callable[..., Tensor]:
    read: dict[str, Tensor] = {}

    def elements(kind: str, key: str, location: str, count: int) -> Tensor:
        if key not in read:
            read[key] = _placed(data_of(key), kind, location, count, target)
        return read[key]

    return elements


def _load_old(file: IO[bytes], target: Location, weights_only: bool) -> Any:
    """The elements come after the pickle, so that is read twice: first only for their types."""
    kinds: dict[str, str] = {}

    def next_pickle(trusted: bool = False) -> Any:
        return _Unpickler(file, not trusted, lambda kind, key, *_: kinds.update({key: kind})).load()

    for _ in ("magic", "protocol", "system"):
        next_pickle()
    start, stored = file.tell(), {}
    next_pickle(not weights_only)
    keys, here, end = next_pickle(), file.tell(), file.seek(0, os.SEEK_END)
    file.seek(here)
    for key in keys:
        stored[key] = file.read(min(int.from_bytes(file.read(8), "little") * _item_size(kinds[key]), end))
    file.seek(start)
    return _Unpickler(file, weights_only, _reader(stored.pop, target)).load()


def _load(file: IO[bytes], target: Location, weights_only: bool) -> Any:
    start, opening = file.tell(), file.read(len(_OLD_MAGIC))
    file.seek(start)
    if opening == _OLD_MAGIC:
        return _load_old(file, target, weights_only)
    if not opening.startswith(b"PK"):
        raise ValueError("it is no file of `save` or `torch.save`; for safetensors use load_safetensors")
    with zipfile.ZipFile(file) as archive:
        names, members = archive.namelist(), archive.infolist()
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("it is compressed by another method than deflate")
        if sum(member.file_size for member in members) > _FREE_BYTES + _MOST_UNPACKING * file.seek(0, os.SEEK_END):
            raise ValueError(f"it unpacks to more than {_FREE_BYTES >> 20} MiB and {_MOST_UNPACKING} times its size")
        pickles = [name for name in names if name.endswith("/data.pkl") and not name.startswith("__MACOSX")]
        if len(pickles) != 1 or any(name.endswith("/constants.pkl") for name in names):
            raise ValueError("it is a zip of other files, or a TorchScript program")

        def read(name: str) -> bytes:
            with archive.open(name) as member:  # Given no size, it would unpack far past the declared one.
                return member.read(archive.getinfo(name).file_size + 1)

        folder = pickles[0].removesuffix("data.pkl")
        if f"{folder}byteorder" in names and read(f"{folder}byteorder") != b"little":
            raise ValueError("its numbers are big-endian")
        elements = _reader(lambda key: read(f"{folder}data/{key}"), target)
        return _Unpickler(io.BytesIO(read(pickles[0])), weights_only, elements).load()


def load(f: File, map_location: Location = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """Reads what `save` or `torch.save` wrote. Tensors go to `map_location`, or else to the device that they were on.

    It takes only tensors, numbers, strings and collections of them. With `weights_only=False` it may run any code.
    """
    is_path = isinstance(f, (str, os.PathLike))
    with open(f, "rb") if isinstance(f, (str, os.PathLike)) else contextlib.nullcontext(f) as file:
        try:
            return _load(file, map_location, weights_only is not False)
        except (_Untrusted, Error):
            raise
        except _DAMAGE as error:
            unsaid = "it asks for more memory than there is" if isinstance(error, MemoryError) else "it is cut short"
            raise Error(f"load: {f if is_path else 'the file'}: {str(error) or unsaid}") from error
