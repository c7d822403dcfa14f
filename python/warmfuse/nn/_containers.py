"""Modules that hold others."""

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, TypeVar

from ._module import Module

__all__ = ["ModuleDict", "ModuleList", "Sequential"]

L = TypeVar("L", bound="_Series")


class _Series(Module):
    def _named(self) -> dict[str, Module]:
        return dict(self._members(Module))

    def append(self: L, module: Module) -> L:
        self.add_module(str(len(self)), module)
        return self

    def extend(self: L, modules: Iterable[Module]) -> L:
        for module in list(modules):
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._named())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._named().values())

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        if not isinstance(index, slice):
            return chosen
        # A slice only looks at its modules: they keep their paths, and no capture sees a change.
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        vars(part).update((str(i), module) for i, module in enumerate(chosen))
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(self._named())[operator.index(index)], module)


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


class ModuleDict(Module):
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
        return dict(self._members(Module))[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        if name not in self.keys():
            raise KeyError(name)
        delattr(self, name)

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())
