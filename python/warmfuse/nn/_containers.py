"""Modules that hold others, or parameters."""

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, TypeVar

from .._core import Tensor
from ._members import Parameter, check_member, check_new_name, kind_of
from ._module import Module, as_module

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]

L = TypeVar("L", bound="_Series")


class _Container(Module):
    """Knows the names of its modules without looking through its attributes."""

    def _names(self) -> list[str]:
        attributes = vars(self)
        if "_known_names" not in attributes:
            attributes["_known_names"] = list(self._modules)
        return attributes["_known_names"]  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        names, is_new, was_module = self._names(), name not in vars(self), kind_of(self, name) == "module"
        super().__setattr__(name, value)
        is_module = kind_of(self, name) == "module"
        if is_new and is_module:
            names.append(name)
        elif was_module != is_module:
            del vars(self)["_known_names"]

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        vars(self).pop("_known_names", None)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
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

    __iadd__ = extend

    def _new(self) -> "_Series":
        return Sequential() if isinstance(self, Sequential) else ModuleList()

    def __add__(self, other: Iterable[Module]) -> "_Series":
        return self._new().extend([*self, *other])

    def _renumber(self, modules: list[Module]) -> None:
        for name in list(self._names()):
            delattr(self, name)
        self.extend(modules)

    def insert(self: L, index: int, module: Module) -> L:
        modules = list(self)
        modules.insert(index, as_module(index, module))
        check_member(self, str(index), None, module)
        self._renumber(modules)
        return self

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def pop(self, key: int | slice) -> Any:
        taken = self[key]
        del self[key]
        return taken

    def __iter__(self) -> Iterator[Any]:
        return iter([vars(self)[name] for name in self._names()])

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return vars(self)[self._names()[index]]
        # A slice only looks at its modules: they keep their paths, and no capture sees a change.
        part, names = self._new(), self._names()[index]
        keeps_names = isinstance(self, Sequential)
        chosen = {name if keeps_names else str(i): vars(self)[name] for i, name in enumerate(names)}
        vars(part).update(chosen, _known_names=list(chosen), _vacant=dict.fromkeys(chosen, "module"))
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

    def __mul__(self, times: int) -> "Sequential":
        return Sequential(*list(self) * times)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(_Container):
    """Modules by name."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update({} if modules is None else modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def pop(self, key: str) -> Any:
        taken = self[key]
        del self[key]
        return taken

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def keys(self) -> KeysView[str]:
        return dict(self._modules).keys()

    def values(self) -> ValuesView[Any]:
        return dict(self._modules).values()

    def items(self) -> ItemsView[str, Any]:
        return dict(self._modules).items()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return vars(self)[name]

    def __contains__(self, name: str) -> bool:
        return kind_of(self, name) == "module"

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())


def _as_parameter(value: Any) -> Any:
    return Parameter(value) if isinstance(value, Tensor) and not isinstance(value, Parameter) else value


class ParameterList(Module):
    """Parameters named "0", "1", ... A tensor that is put in becomes one."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self._size = 0
        self.extend(() if values is None else values)

    def append(self, value: Any) -> "ParameterList":
        setattr(self, str(self._size), _as_parameter(value))
        self._size += 1
        return self

    def extend(self, values: Iterable[Any]) -> "ParameterList":
        if isinstance(values, Tensor):
            raise TypeError("a ParameterList takes a collection of tensors, and not one tensor")
        for value in list(values):
            self.append(value)
        return self

    __iadd__ = extend

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        return ParameterList(self[each] for each in chosen) if isinstance(chosen, range) else getattr(self, str(chosen))

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, str(range(len(self))[operator.index(index)]), _as_parameter(value))


class ParameterDict(Module):
    """Parameters by name. A tensor that is put in becomes one. As in PyTorch, a plain dict is taken in sorted order."""

    def __init__(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        self._keys: dict[str, None] = {}
        self.update({} if parameters is None else parameters)

    def update(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        given = dict(parameters)
        for name in sorted(given) if type(parameters) is dict else given:
            self[name] = given[name]

    def __setitem__(self, name: str, value: Any) -> None:
        check_new_name(self, name)
        setattr(self, name, _as_parameter(value))
        self._keys[name] = None

    def __getitem__(self, name: str) -> Any:
        if name not in self._keys:
            raise KeyError(name)
        return getattr(self, name)

    def __delitem__(self, name: str) -> None:
        del self._keys[name]
        delattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def _plain(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def keys(self) -> KeysView[str]:
        return self._keys.keys()

    def values(self) -> ValuesView[Any]:
        return self._plain().values()

    def items(self) -> ItemsView[str, Any]:
        return self._plain().items()

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self._keys:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._keys else default

    def pop(self, key: str) -> Any:
        taken = self[key]
        del self[key]
        return taken
