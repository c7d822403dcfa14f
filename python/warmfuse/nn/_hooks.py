"""What a module calls before and after its forward, its backward and the loading of its state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from .._core import Tensor, is_grad_enabled
from ..autograd import Function

When = Literal["before", "after", "before_backward", "after_backward", "before_load", "after_load", "after_save"]
_Gradients = tuple[Tensor | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    function: Callable[..., Any]
    when: When
    with_kwargs: bool = False
    always_call: bool = False


def hooks_of(module: Any, when: When) -> list[Hook]:
    return [hook for hook in module._own_hooks if hook.when == when]


def _set_hooks(module: Any, hooks: tuple[Hook, ...]) -> None:
    module._own_hooks = hooks
    module._mark_hooked(bool(hooks))


class RemovableHandle:
    """Removes a hook, at `remove` or at the end of a `with`."""

    def __init__(self, module: Any, hook: Hook) -> None:
        self._module, self._hook = module, hook

    def remove(self) -> None:
        if self._hook in self._module._own_hooks:
            _set_hooks(self._module, tuple(each for each in self._module._own_hooks if each is not self._hook))

    def __enter__(self) -> "RemovableHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def add_hook(module: Any, hook: Hook, prepend: bool = False) -> RemovableHandle:
    if not callable(hook.function):
        raise TypeError(f"a hook must be a function, not {type(hook.function).__name__}")
    _set_hooks(module, (hook, *module._own_hooks) if prepend else (*module._own_hooks, hook))
    return RemovableHandle(module, hook)


class _Tap(Function):
    """Passes values on, and has `change` replace their gradients."""

    @staticmethod
    def forward(ctx: Any, change: Callable[[_Gradients], _Gradients], *values: Tensor) -> Any:
        ctx.change = change
        return tuple(value.clone() for value in values)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        return None, *ctx.change(grad_outputs)


def _tracked(values: Sequence[Any]) -> list[int]:
    return [i for i, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad]


def _tapped(values: Sequence[Any], change: Callable[[_Gradients], _Gradients]) -> list[Any]:
    """`change` has a place for each of `values`, with None where there is no gradient."""
    places, count = _tracked(values), len(values)

    def spread(grads: _Gradients) -> _Gradients:
        known = dict(zip(places, grads, strict=True))
        changed = change(tuple(known.get(i) for i in range(count)))
        return tuple(changed[i] for i in places)

    fresh = dict(zip(places, _Tap.apply(spread, *(values[i] for i in places)), strict=True)) if places else {}
    return [fresh.get(i, value) for i, value in enumerate(values)]


class _BackwardCall:
    """The backward hooks of one call of a module."""

    def __init__(self, module: Any, args: tuple[Any, ...]) -> None:
        self._module = module
        self._before, self._after = hooks_of(module, "before_backward"), hooks_of(module, "after_backward")
        self._inputs, self._has_tracked_input = len(args), bool(_tracked(args))
        self._grad_output: _Gradients | None = None

    def _through(self, hooks: list[Hook], grads: _Gradients, *more: _Gradients) -> _Gradients:
        for hook in hooks:
            given = hook.function(self._module, grads, *more)
            if given is not None and len(given) != len(grads):
                raise RuntimeError(f"a backward hook returned {len(given)} gradients in place of {len(grads)}")
            grads = grads if given is None else tuple(given)
        return grads

    def at_outputs(self, grads: _Gradients) -> _Gradients:
        self._grad_output = grads = self._through(self._before, grads)
        if not self._has_tracked_input:
            self.at_inputs((None,) * self._inputs)
        return grads

    def at_inputs(self, grads: _Gradients) -> _Gradients:
        grad_output, self._grad_output = self._grad_output, None
        return grads if grad_output is None else self._through(self._after, grads, grad_output)


def _arguments_after(hook: Hook, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = hook.function(module, args, kwargs) if hook.with_kwargs else hook.function(module, args)
    if given is None:
        return args, kwargs
    if not hook.with_kwargs:
        return given if isinstance(given, tuple) else (given,), kwargs
    if not isinstance(given, tuple) or len(given) != 2:
        raise TypeError("a forward pre-hook with keywords must return None, or a pair (args, kwargs)")
    return given


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def result_after(hook: Hook) -> Any:
        given = hook.function(module, args, kwargs, result) if hook.with_kwargs else hook.function(module, args, result)
        return result if given is None else given

    result: Any = None
    called, backward = set(), None
    try:
        for hook in hooks_of(module, "before"):
            args, kwargs = _arguments_after(hook, module, args, kwargs)
        if is_grad_enabled() and any(hook.when.endswith("backward") for hook in module._own_hooks):
            backward = _BackwardCall(module, args)
            args = tuple(_tapped(args, backward.at_inputs))
        result = module.forward(*args, **kwargs)
        for hook in hooks_of(module, "after"):
            called.add(hook)
            result = result_after(hook)
    except Exception:
        for hook in hooks_of(module, "after"):
            if hook.always_call and hook not in called:
                result_after(hook)
        raise
    if backward is None:
        return result
    if isinstance(result, tuple):
        return getattr(type(result), "_make", tuple)(_tapped(result, backward.at_outputs))
    return _tapped([result], backward.at_outputs)[0]
