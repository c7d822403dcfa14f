"""What a module calls before and after its forward."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    function: Callable[..., Any]
    is_after: bool
    with_kwargs: bool
    always_call: bool = False


class RemovableHandle:
    """Removes a hook, at `remove` or at the end of a `with`."""

    def __init__(self, module: Any, hook: Hook) -> None:
        self._module, self._hook = module, hook

    def remove(self) -> None:
        if self._hook in self._module._hooks:
            self._module._set_hooks(tuple(each for each in self._module._hooks if each is not self._hook))

    def __enter__(self) -> "RemovableHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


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

    result, called = None, set()
    try:
        for hook in module._hooks:
            if not hook.is_after:
                args, kwargs = _arguments_after(hook, module, args, kwargs)
        result = module.forward(*args, **kwargs)
        for hook in module._hooks:
            if hook.is_after:
                called.add(hook)
                result = result_after(hook)
    except Exception:
        for hook in module._hooks:
            if hook.always_call and hook not in called:
                result_after(hook)
        raise
    return result
