"""Modes of a thread. Each is a context manager and a decorator."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from . import _core
from ._core import Device, DType, Error

__all__ = [
    "autocast",
    "default_device",
    "enable_grad",
    "get_autocast_dtype",
    "inference_mode",
    "is_autocast_enabled",
    "no_grad",
    "set_default_device",
    "set_grad_enabled",
]

F = TypeVar("F", bound=Callable[..., Any])


class _Mode:
    """May be entered again while it is open, on one thread. As a decorator it serves any number."""

    def __init__(self, start: Callable[[], Callable[[], None]]) -> None:
        """`start` sets the mode, and returns what ends it."""
        self._start = start
        self._ends: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self._ends.append(self._start())

    def __exit__(self, *exception: object) -> None:
        self._ends.pop()()

    def __call__(self, function: F) -> F:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a mode belongs to a thread, so it cannot decorate an async function")

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _Mode(self._start):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with contextlib.closing(function(*args, **kwargs)) as generator:
                sent = None
                while True:
                    try:
                        with _Mode(self._start):
                            item = generator.send(sent)
                    except StopIteration as stop:
                        return stop.value
                    sent = yield item

        return cast(F, generate if inspect.isgeneratorfunction(function) else call)


def _start_grad_mode(mode: bool) -> Callable[[], None]:
    previous = _core.is_grad_enabled()
    _core.set_grad_enabled(bool(mode))
    return functools.partial(_core.set_grad_enabled, previous)


class _BareMode(_Mode):
    """As a decorator it needs no brackets."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls()(args[0]) if args and callable(args[0]) else super().__new__(cls)


class no_grad(_BareMode):
    """Ops record no history."""

    def __init__(self) -> None:
        super().__init__(functools.partial(_start_grad_mode, False))


class enable_grad(_BareMode):
    """Ops record history."""

    def __init__(self) -> None:
        super().__init__(functools.partial(_start_grad_mode, True))


class inference_mode(_BareMode):
    """`no_grad` if `mode` is true, and else `enable_grad`. What is made in it can be used anywhere."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(functools.partial(_start_grad_mode, not mode))


class set_grad_enabled(_Mode):
    """Sets the mode at once. In a `with` statement or as a decorator, it does so only for that."""

    def __init__(self, mode: bool) -> None:
        super().__init__(functools.partial(_start_grad_mode, mode))
        self._undo: Callable[[], None] | None = self._start()

    def _take_back(self) -> None:
        if self._undo is not None:
            self._undo()
            self._undo = None

    def __enter__(self) -> None:
        self._take_back()
        super().__enter__()

    def __call__(self, function: F) -> F:
        self._take_back()
        return super().__call__(function)


class autocast(_Mode):
    """Matmuls and attention take operands of `dtype`, on every device, and accumulate in float32.

    Without a `dtype` it takes that of an outer scope, or else float16 for "cuda" and otherwise bfloat16. Training in
    float16 needs a `GradScaler`.
    """

    def __init__(
        self,
        device_type: str | None = None,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if device_type not in (None, "cpu", "cuda"):
            raise Error(f'autocast: device_type is {device_type!r}, and must be "cpu" or "cuda"')
        enabled = bool(enabled) and dtype is not DType.float32
        if enabled and dtype not in (None, DType.bfloat16, DType.float16):
            raise Error(f"autocast: dtype is {dtype}, and must be warmfuse.bfloat16 or warmfuse.float16")
        chosen = (dtype if enabled else None) or get_autocast_dtype(device_type or "cpu")
        super().__init__(lambda: _core.Autocast(chosen, enabled).close)


def is_autocast_enabled(device_type: str | None = None) -> bool:
    return _core.is_autocast_enabled()


def get_autocast_dtype(device_type: str) -> DType:
    return _core.autocast_dtype() or (DType.float16 if device_type == "cuda" else DType.bfloat16)


class default_device(_Mode):
    """New tensors and modules are made on `device`."""

    def __init__(self, device: Device | str) -> None:
        chosen = Device(device)
        super().__init__(lambda: _core.DeviceScope(chosen).close)


def plain_modes() -> _Mode:
    """Every mode but that of gradients is as in a new thread, and new tensors are made on the CPU."""
    return _Mode(lambda: _core.PlainModes().close)


def set_default_device(device: Device | str) -> None:
    """Sets the default of the whole process, which starts as WARMFUSE_DEVICE or the CPU."""
    _core.set_default_device(Device(device))
