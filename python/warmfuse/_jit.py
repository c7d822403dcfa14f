"""Compiled functions."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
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
        self._options = (name, capture, tuple(disable_passes))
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

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy compiles the copy of its body. One that a decorator has left under the body's name goes by that."""
        name: str = getattr(self._body, "__qualname__", "")
        home: object = sys.modules.get(getattr(self._body, "__module__", ""))
        for part in name.split("."):
            home = getattr(home, part, None)
        return name if home is self else (type(self), (self._body, *self._options))

    def stats(self) -> _core.Stats:
        """Calls, hits, misses and the latest miss's reason, kernels, launches and memory."""
        return self._compiled.stats()


class CompiledModule(CompiledFunction[P, R]):
    """A module whose calls are compiled. In all else it is that module, to `isinstance` and to its owner too."""

    _body: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._body.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_compiled" not in vars(self):
            raise AttributeError(name)
        found = getattr(self._body, name)
        if not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = found(*args, **kwargs)
            return self if result is self._body else result  # So `jit(model).eval()` is still compiled.

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if "_compiled" in vars(self):
            setattr(self._body, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._body, name)

    def __getitem__(self, index: Any) -> Any:
        return self._body[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._body[index] = value

    def __iter__(self) -> Iterator[Any]:
        yield from self._body

    def __len__(self) -> int:
        return len(self._body)

    def __bool__(self) -> bool:
        return bool(self._body)

    def __repr__(self) -> str:
        return f"jit({self._body!r})"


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
        return functools.partial(jit, name=name, capture=capture, disable_passes=disable_passes)
    kind = CompiledModule if isinstance(body, _core.ModuleBase) else CompiledFunction
    return kind(body, name, capture, disable_passes)


def compile(model: Callable[..., Any] | None = None, *, disable: bool = False, **hints: object) -> Any:
    """`jit` under PyTorch's name. `mode`, `dynamic`, `fullgraph`, `backend` and `options` change nothing."""
    if unknown := hints.keys() - {"mode", "dynamic", "fullgraph", "backend", "options"}:
        raise TypeError(f"compile: there is no option {unknown.pop()!r}")
    if model is None:
        return functools.partial(compile, disable=disable)
    return model if disable else jit(model)
