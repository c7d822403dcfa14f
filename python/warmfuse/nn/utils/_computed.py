"""Attributes of a module that are computed from its other tensors whenever they are read."""

import functools
from typing import Any, Protocol

from .._module import Module, blank


class Computed(Protocol):
    def read(self, module: Module, name: str) -> Any: ...
    def write(self, module: Module, name: str, value: Any) -> None: ...


def computed_of(module: Module) -> dict[str, Computed]:
    found: dict[str, Computed] = getattr(module, "_computed", {})
    return found


def plain_class(module: Module) -> Any:
    return vars(module.__class__).get("_plain_class", module.__class__)


def _blank(plain: Any, names: tuple[str, ...], training: bool) -> Any:
    return blank(_class_with(plain, names), training)


def _property(name: str) -> property:
    return property(
        lambda module: module._computed[name].read(module, name),
        lambda module, value: module._computed[name].write(module, name, value),
    )


@functools.cache
def _class_with(plain: Any, names: tuple[str, ...]) -> Any:
    """A subclass with properties, which keeps the name that initialisers look for, and can be pickled."""
    body = {name: _property(name) for name in names} | {
        "_plain_class": plain,
        "__module__": plain.__module__,
        "__reduce__": lambda module: (_blank, (plain, names, module.training), module.__getstate__()),
    }
    return type(plain)(plain.__name__, (plain,), body) if names else plain


def set_computed(module: Module, name: str, computed: Computed | None) -> None:
    """None takes the attribute away."""
    others = {key: value for key, value in computed_of(module).items() if key != name}
    module._computed = others if computed is None else others | {name: computed}
    module.__class__ = _class_with(plain_class(module), tuple(module._computed))
