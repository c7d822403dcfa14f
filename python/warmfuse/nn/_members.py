"""What a module holds: its attributes that are parameters, buffers or modules.

These are functions and not methods, so that users' modules may have attributes of the same names.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, Literal

from .._core import Error, ModuleBase, Tensor
from .._creation import zeros
from .._jit import CompiledModule

Kind = Literal["parameter", "buffer", "module"]


class Parameter(Tensor):
    """A tensor that a module trains. It shares its elements with `data`, and in-place ops keep its address."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        super().__init__(zeros(0) if data is None else data)
        self.requires_grad_(bool(requires_grad))

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """Assigning it to a module's attribute does what `register_buffer` does."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        super().__init__(zeros(0) if data is None else data)
        self.persistent = persistent


class _StandIn(ModuleBase):
    pass


def stand_in(**attributes: object) -> ModuleBase:
    """Something with these attributes, for one call of a layer's definition."""
    module = _StandIn()
    vars(module).update(attributes)
    return module


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def uncompiled(member: Any) -> Any:
    return uncompiled(member._body) if type(member) is CompiledModule else member


def kind_of(module: Any, name: str) -> Kind | None:
    """What an attribute is. One that is None keeps the kind that it was registered as."""
    module = uncompiled(module)
    attributes = vars(module)
    if name not in attributes:
        return None
    value = attributes[name]
    if isinstance(value, ModuleBase):
        return None if uncompiled(value) is module else "module"
    if isinstance(value, Parameter) or name in module._lent_parameters:
        return "parameter"
    if name in module._persistent:
        return "buffer"
    return module._vacant.get(name) if value is None else None


def members(module: Any, kind: type[Any]) -> list[tuple[str, Any]]:
    module = uncompiled(module)
    attributes = list(vars(module).items())
    return [(name, value) for name, value in attributes if isinstance(value, kind) and uncompiled(value) is not module]


def walk(module: Any, prefix: str, enters: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """`enters` says which compiled modules count."""
    yield prefix, uncompiled(module)
    for name, child in members(module, ModuleBase):
        if uncompiled(child) is child or enters(child):
            yield from walk(child, dotted(prefix, name), enters)


def tree(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A module and all below it, under every name that they have.

    A compiled module counts only if it is not there uncompiled too, so that compiling a part adds no names.
    """
    plain = functools.cache(lambda: {id(each) for _, each in walk(module, "", lambda compiled: False)})
    return walk(module, prefix, lambda compiled: id(uncompiled(compiled)) not in plain())


def tensors(module: Any, kind: Kind, prefix: str = "", recurse: bool = True) -> dict[str, Any]:
    return {
        dotted(path, name): tensor
        for path, owner in (tree(module, prefix) if recurse else [(prefix, module)])
        for name, tensor in members(owner, Tensor)
        if kind_of(owner, name) == kind
    }


def own_state(module: Any) -> dict[str, Tensor]:
    """Its own parameters, and then its persistent buffers."""
    buffers = tensors(module, "buffer", recurse=False).items()
    return tensors(module, "parameter", recurse=False) | {name: it for name, it in buffers if module._persistent[name]}


def state_of(module: Any) -> dict[str, Tensor]:
    """The tensors themselves that a checkpoint holds."""
    return {dotted(path, name): tensor for path, owner in tree(module) for name, tensor in own_state(owner).items()}


def distinct(named: Iterable[tuple[str, Any]], remove_duplicate: bool = True) -> Iterator[tuple[str, Any]]:
    first: dict[object, tuple[str, Any]] = {}
    for name, member in named:
        first.setdefault(id(member) if remove_duplicate else name, (name, member))
    return iter(first.values())


def check_member(module: Any, name: str, old: object, value: object) -> None:
    if isinstance(old, Parameter) and value is not None and not isinstance(value, Parameter):
        raise TypeError(f'"{name}" is a parameter, so it takes only a Parameter or None; or use copy_')
    if name in module._persistent and value is not None and not isinstance(value, (Tensor, ModuleBase)):
        raise TypeError(f'"{name}" is a buffer, so it takes only a tensor or None')
    is_own_call = value is not module and uncompiled(value) is module
    if isinstance(value, ModuleBase) and not is_own_call and any(each is module for _, each in tree(value)):
        raise Error(f'"{name}" would make the module contain itself')


def check_new_name(module: Any, name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the name of a module's member must be a string, not {type(name).__name__}")
    if not name or "." in name:
        raise KeyError(f'the name "{name}" is empty or has a dot')
    if hasattr(type(module), name):
        raise KeyError(f'the name "{name}" is taken')


def set_path(module: Any, path: str) -> None:
    module._module_path = path
    for name, child in members(module, ModuleBase):
        set_path(child, dotted(path, name))


def register(module: Any, name: str, kind: Kind, value: object) -> None:
    check_new_name(module, name)
    if value is None:
        vars(module)["_vacant"] = {**module._vacant, name: kind}
    setattr(module, name, value)


def member_at(module: Any, target: str, kind: Kind) -> Any:
    path, _, name = target.rpartition(".")
    owner = module.get_submodule(path)
    member = getattr(owner, name)
    if not (isinstance(member, ModuleBase) if kind == "module" else kind_of(owner, name) == kind):
        raise AttributeError(f'"{target}" is not a {kind}')
    return member


class Table(MutableMapping[str, Any]):
    """A module's own members of one kind, as PyTorch's `_modules`, `_parameters` and `_buffers` have them."""

    def __init__(self, module: Any, kind: Kind) -> None:
        self._module, self._kind = module, kind

    def __getitem__(self, name: str) -> Any:
        if kind_of(self._module, name) != self._kind:
            raise KeyError(name)
        return vars(self._module)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self:
            setattr(self._module, name, value)
        else:
            getattr(self._module, f"register_{self._kind}")(name, value)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self._module, name)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in vars(self._module) if kind_of(self._module, name) == self._kind])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))
