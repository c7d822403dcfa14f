"""Arguments that tell PyTorch how to lay a tensor out in memory. The compiler chooses that here."""

import enum
import warnings

from . import _core
from ._core import DType, Error

__all__ = [
    "channels_last",
    "channels_last_3d",
    "contiguous_format",
    "get_default_dtype",
    "get_num_threads",
    "layout",
    "memory_format",
    "preserve_format",
    "set_default_dtype",
    "set_num_threads",
    "strided",
]


class memory_format(enum.Enum):
    """An order of dimensions in memory. It changes no value and no kernel."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()

    @property
    def rank(self) -> int | None:
        """That of the tensors whose channels it puts last."""
        return {"channels_last": 4, "channels_last_3d": 5}.get(self.name)


class layout(enum.Enum):
    """Every tensor is dense."""

    strided = enum.auto()


contiguous_format, preserve_format, channels_last, channels_last_3d = memory_format
strided = layout.strided


def check_hints(hints: dict[str, object]) -> None:
    for name, value in hints.items():
        if name not in ("layout", "memory_format", "pin_memory"):
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if name == "layout" and value not in (None, strided):
            raise Error(f"the layout is {value}, and warmfuse has no sparse layouts")


def get_default_dtype() -> DType:
    """That of Python's floats, and of new layers."""
    return DType.float32


def set_default_dtype(d: DType) -> None:
    """Refuses all but float32."""
    if d is not DType.float32:
        raise Error(f"set_default_dtype: the default is always float32; pass dtype={d}, or convert a model with to()")


def get_num_threads() -> int:
    """The threads that share a kernel on the CPU. From then on, their number stays as it is."""
    return _core.get_num_threads()


def set_num_threads(threads: int) -> None:
    """Chooses that number, if no op has run yet. No result depends on it."""
    if not 0 < threads <= 1024:
        raise Error(f"set_num_threads: {threads} is not from 1 to 1024")
    _core.propose_thread_count(threads)
    if get_num_threads() != threads:
        warnings.warn(f"set_num_threads: {get_num_threads()} are in use already; call it first", stacklevel=2)
