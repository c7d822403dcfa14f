"""`save` and `load`, on PyTorch's files: a zip of one pickle, and of the elements of the tensors that it names."""

import array
import collections
import contextlib
import io
import math
import os
import pickle
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from . import _core
from ._core import Device, DType, Error, InternalError, Size, Tensor
from ._modes import default_device
from ._unpickler import NARROW, STORAGES, Unpickler, Untrusted, expect
from .nn import Buffer, Parameter

__all__ = ["load", "save"]

File = str | os.PathLike[str] | IO[bytes]
Location = Device | str | Mapping[str, str] | Callable[[Tensor, str], Tensor | None] | None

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
#: One of these opens the files of PyTorch before 1.6, which are no zips.
_OLD_MAGICS = tuple(pickle.dumps(0x1950A86A20F9469CFC6C, protocol) for protocol in (2, 3, 4, 5))
_FREE_BYTES, _MOST_UNPACKING = 256 << 20, 100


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
        kind = _Name("torch", STORAGES[tensor.dtype])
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


def _item_size(kind: str) -> int:
    return array.array(NARROW[kind]).itemsize if kind in NARROW else _dtype_of(kind).itemsize


def _dtype_of(kind: str) -> DType:
    return next(dtype for dtype, name in STORAGES.items() if name == kind)


def _placed(data: bytes, kind: str, location: str, count: int, target: Location) -> Tensor:
    if len(data) != count * _item_size(kind):
        raise ValueError(f"it has {len(data)} bytes for {count} elements of a {kind}")
    with default_device("cpu"):
        if kind in NARROW:
            elements = _core.from_bytes(
                array.array("i", array.array(NARROW[kind], data)).tobytes(), [count], DType.int32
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


def _load_old(file: IO[bytes], target: Location, most_bytes: int, weights_only: bool) -> Any:
    """The elements come after the pickle, so that is read twice: first only for their types."""
    kinds: dict[str, str] = {}

    def next_pickle(trusted: bool = False) -> Any:
        return Unpickler(file, None if trusted else most_bytes, lambda kind, key, *_: kinds.update({key: kind})).load()

    for _ in ("magic", "protocol", "system"):
        next_pickle()
    start, stored = file.tell(), {}
    next_pickle(not weights_only)
    keys, here, end = next_pickle(), file.tell(), file.seek(0, os.SEEK_END)
    file.seek(here)
    for key in keys:
        expect(key, str, "the key of a tensor's elements")
        stored[key] = file.read(min(int.from_bytes(file.read(8), "little") * _item_size(kinds[key]), end))
    file.seek(start)
    return Unpickler(file, most_bytes if weights_only else None, _reader(stored.pop, target)).load()


def _load(file: IO[bytes], target: Location, weights_only: bool) -> Any:
    start, opening = file.tell(), file.read(max(map(len, _OLD_MAGICS)))
    most_bytes = _FREE_BYTES + _MOST_UNPACKING * file.seek(0, os.SEEK_END)
    file.seek(start)
    if opening.startswith(_OLD_MAGICS):
        return _load_old(file, target, most_bytes, weights_only)
    if not opening.startswith(b"PK"):
        raise ValueError("it is no file of `save` or `torch.save`; for safetensors use load_safetensors")
    with zipfile.ZipFile(file) as archive:
        names, members = archive.namelist(), archive.infolist()
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("it is compressed by another method than deflate")
        if sum(member.file_size for member in members) > most_bytes:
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
        return Unpickler(io.BytesIO(read(pickles[0])), most_bytes if weights_only else None, elements).load()


def _reason(error: Exception) -> str:
    """In one short line, as it may quote the file."""
    text = str(error) or (
        "it asks for more memory than there is" if isinstance(error, MemoryError) else "it is cut short"
    )
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:400]) + ("..." if len(text) > 400 else "")


def load(f: File, map_location: Location = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """Reads what `save` or `torch.save` wrote. Tensors go to `map_location`, or else to the device that they were on.

    It takes only tensors, numbers, strings and collections of them. With `weights_only=False` it may run any code.
    """
    is_path = isinstance(f, (str, os.PathLike))
    with open(f, "rb") if isinstance(f, (str, os.PathLike)) else contextlib.nullcontext(f) as file:
        try:
            return _load(file, map_location, weights_only is not False)
        except InternalError:
            raise
        except _DAMAGE as error:
            kind = pickle.UnpicklingError if isinstance(error, Untrusted) else Error
            raise kind(f"load: {f if is_path else 'the file'}: {_reason(error)}") from error
