"""Modules that hold others."""

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, TypeVar

from ._module import Module

__all__ = ["ModuleDict", "ModuleList", "Sequential"]

L = TypeVar("L", bound="_Series")


class _Container(Module):
    """Knows the names of its modules without looking through its attributes."""

    def _names(self) -> list[str]:
        attributes = vars(self)
        if "_known_names" not in attributes:
            attributes["_known_names"] = [name for name, _ in self._members(Module)]
        return attributes["_known_names"]  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        names, is_new, was_module = self._names(), name not in vars(self), isinstance(vars(self).get(name), Module)
        super().__setattr__(name, value)
        if is_new and isinstance(value, Module):
            names.append(name)
        elif was_module != isinstance(value, Module):
            del vars(self)["_known_names"]

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        vars(self).pop("_known_names", None)

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        super().__setstate__(state)
        vars(self).pop("_known_names", None)

    def __len__(self) -> int:
        return len(self._names())


class _Series(_Container):
    def append(self: L, module: Module) -> L:
        self.add_module(str(len(self)), module)
        return self

    def extend(self: L, modules: Iterable[Module]) -> L:
        for module in list(modules):
            self.append(module)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter([vars(self)[name] for name in self._names()])

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return vars(self)[self._names()[index]]
        # A slice only looks at its modules: they keep their paths, and no capture sees a change.
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        chosen = {str(i): vars(self)[name] for i, name in enumerate(self._names()[index])}
        vars(part).update(chosen, _known_names=list(chosen))
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._names()[operator.index(index)], module)


class ModuleList(_Series):
    """Modules named "0", "1", ..., for the owner's `forward` to use as it likes."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class Sequential(_Series):
    """Modules, or a dict of named ones, each fed the result of the one before."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for module in modules:
            if isinstance(module, Mapping):
                for name, named in module.items():
                    self.add_module(name, named)
            else:
                self.append(module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(_Container):
    """Modules by name."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        for name, module in (modules or {}).items():
            self[name] = module

    def keys(self) -> KeysView[str]:
        return dict(self._members(Module)).keys()

    def values(self) -> ValuesView[Any]:
        return dict(self._members(Module)).values()

    def items(self) -> ItemsView[str, Any]:
        return dict(self._members(Module)).items()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return vars(self)[name]

    def __contains__(self, name: str) -> bool:
        return isinstance(vars(self).get(name), Module)

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())
