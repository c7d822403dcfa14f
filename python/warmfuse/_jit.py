"""Compiled functions."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

from . import _core

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Capture = Literal["always", "once"]


class CompiledFunction(Generic[P, R]):
    """Each call is recorded as one program, fused, and run from a cache. Many threads may call it at once."""

    def __init__(self, body: Callable[P, R], name: str | None, capture: Capture, disable_passes: Sequence[str]) -> None:
        if not callable(body):
            raise TypeError(f"jit: expected a function, got {type(body).__name__}")
        if inspect.isgeneratorfunction(body) or inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError("jit: the body of a generator or an async function runs only after the call")
        if capture not in ("always", "once"):
            raise ValueError(f'jit: capture is {capture!r}, and must be "always" or "once"')
        functools.update_wrapper(self, body, updated=())
        self._body = body
        name = name or getattr(body, "__name__", None) or type(body).__name__
        self._compiled = _core.Compiled(name, capture == "once", disable_passes)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._compiled.call(self._body, args, kwargs)  # type: ignore[no-any-return]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "CompiledFunction[P, R]": ...
    @overload
    def __get__(
        self: "CompiledFunction[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "CompiledFunction[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def stats(self) -> _core.Stats:
        """Calls, hits, misses and the latest miss's reason, kernels, launches and memory."""
        return self._compiled.stats()


@overload
def jit(
    body: Callable[P, R], /, *, name: str | None = None, capture: Capture = "always", disable_passes: Sequence[str] = ()
) -> CompiledFunction[P, R]: ...
@overload
def jit(
    *, name: str | None = None, capture: Capture = "always", disable_passes: Sequence[str] = ()
) -> Callable[[Callable[P, R]], CompiledFunction[P, R]]: ...
def jit(
    body: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    capture: Capture = "always",
    disable_passes: Sequence[str] = (),
) -> Any:
    """Compiles a function, a method or a module.

    With `capture="always"` the body runs on every call, but only to record, so any Python works. With `"once"` it runs
    once per signature, and may depend only on its arguments, on tensors, and on modules and optimizers.
    """
    if body is None:
        return lambda given: CompiledFunction(given, name, capture, disable_passes)
    return CompiledFunction(body, name, capture, disable_passes)
