"""Parameter and Module."""

import copyreg
import functools
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .. import _core
from .._core import Device, DType, Error, Tensor
from .._creation import zeros_like
from .._jit import CompiledModule
from .._methods import parse_target
from ._hooks import Hook, RemovableHandle, call_with_hooks

M = TypeVar("M", bound="Module")
_ABSENT = object()
_call = _core.ModuleBase._call  # Looking it up on a module would bind a new method for each call.


class Parameter(Tensor):
    """A tensor that a module trains. It shares its elements with `data`, and in-place ops keep its address."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        super().__init__(data)
        self.requires_grad_(requires_grad)


def zero_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        grad = parameter.grad
        if grad is not None and grad._is_writable():
            grad.detach_().zero_()
        elif grad is not None:
            parameter.grad = zeros_like(parameter)


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _uncompiled(member: Any) -> Any:
    return _uncompiled(member._body) if type(member) is CompiledModule else member


def _is_unchanged(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, (int, float, str)) and repr(old) == repr(new))


class Module(_core.ModuleBase):
    """Derive from it, assign parameters and modules to attributes, and define `forward`.

    A function with `capture="once"` is recorded again after an attribute of a module that it uses has been set.
    """

    forward: Callable[..., Any]
    _persistent: dict[str, bool]  # Has a key for each buffer.
    _lent_parameters: frozenset[str] = frozenset()  # Those in whose places `functional_call` has put other tensors.
    _hooks: tuple[Hook, ...] = ()
    _call_with_hooks = call_with_hooks  # `_call` calls it in place of `forward` while there are hooks.

    def __new__(cls: type[M], *args: Any, **kwargs: Any) -> M:
        module = super().__new__(cls)
        _core.ModuleBase.__init__(module)
        vars(module)["_persistent"] = {}
        return module

    def __init__(self) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self, self.forward, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("training", "_module_path"):
            old = vars(self).get(name, _ABSENT)
            if _is_unchanged(old, value):
                return
            self._check_member(name, old, value)
            self._note_change()
            if isinstance(value, (Parameter, Module)):
                self._persistent.pop(name, None)
        super().__setattr__(name, value)
        if isinstance(value, Module) and _uncompiled(value) is not self:
            value._set_path(_dotted(self._module_path, name))

    def __delattr__(self, name: str) -> None:
        self._note_change()
        super().__delattr__(name)
        self._persistent.pop(name, None)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), (vars(self), self.training)  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        attributes, self.training = state
        vars(self).update(attributes, _persistent=dict(attributes["_persistent"]))
        self._set_path(self._module_path)
        self._mark_hooked(bool(self._hooks))

    def _check_member(self, name: str, old: object, value: object) -> None:
        if isinstance(old, Parameter) and value is not None and not isinstance(value, Parameter):
            raise TypeError(f'"{name}" is a parameter, so it takes only a Parameter or None; or use copy_')
        if name in self._persistent and value is not None and not isinstance(value, (Tensor, Module)):
            raise TypeError(f'"{name}" is a buffer, so it takes only a tensor or None')
        is_own_call = value is not self and _uncompiled(value) is self
        if isinstance(value, Module) and not is_own_call and any(module is self for module in value.modules()):
            raise Error(f'"{name}" would make the module contain itself')

    def _check_new_name(self, name: str) -> None:
        if not name or "." in name:
            raise KeyError(f'the name "{name}" is empty or has a dot')
        if hasattr(type(self), name):
            raise KeyError(f'the name "{name}" is taken')

    def _set_path(self, path: str) -> None:
        self._module_path = path
        for name, child in self._members(Module):
            child._set_path(_dotted(path, name))

    def _members(self, kind: type[Any]) -> Iterator[tuple[str, Any]]:
        members = list(vars(self).items())
        return ((name, value) for name, value in members if isinstance(value, kind) and _uncompiled(value) is not self)

    def _is_parameter(self, name: str, tensor: Tensor) -> bool:
        return isinstance(tensor, Parameter) or name in self._lent_parameters

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._check_new_name(name)
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(f'register_parameter: "{name}" is a {type(param).__name__}, not a Parameter')
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not trained. It is saved if it is `persistent`."""
        self._check_new_name(name)
        if tensor is not None:
            _core.pin(tensor)
        setattr(self, name, tensor)
        self._persistent[name] = persistent

    def add_module(self, name: str, module: "Module | None") -> None:
        self._check_new_name(name)
        if module is not None and not isinstance(module, Module):
            raise TypeError(f'add_module: "{name}" is a {type(module).__name__}, not a Module')
        setattr(self, name, module)

    register_module = add_module

    def _set_hooks(self, hooks: tuple[Hook, ...]) -> None:
        self._hooks = hooks
        self._mark_hooked(bool(hooks))

    def _add_hook(self, hook: Hook, prepend: bool) -> RemovableHandle:
        if not callable(hook.function):
            raise TypeError(f"a hook must be a function, not {type(hook.function).__name__}")
        self._set_hooks((hook, *self._hooks) if prepend else (*self._hooks, hook))
        return RemovableHandle(self, hook)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before each call. Unless it returns None, its result replaces the arguments."""
        return self._add_hook(Hook(hook, False, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args, output)` after each call. Unless it returns None, that replaces the output."""
        return self._add_hook(Hook(hook, True, with_kwargs, always_call), prepend)

    def _member_at(self, target: str, what: str, fits: Callable[["Module", str, Any], bool]) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        member = getattr(owner, name)
        if not fits(owner, name, member):
            raise AttributeError(f'"{target}" is not a {what}')
        return member

    def get_submodule(self, target: str) -> Any:
        """By its dotted name."""
        return self._member_at(target, "module", lambda _, name, it: isinstance(it, Module)) if target else self

    def get_parameter(self, target: str) -> Any:
        return self._member_at(target, "parameter", Module._is_parameter)

    def get_buffer(self, target: str) -> Any:
        return self._member_at(target, "buffer", lambda owner, name, _: name in owner._persistent)

    @property
    def _modules(self) -> Mapping[str, Any]:
        """The children by name, which many models written for PyTorch look at."""
        return types.MappingProxyType(dict(self._members(Module)))

    def _tree(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """This module and all below it, under every name that they have.

        A compiled module counts only if it is not there uncompiled too, so that compiling a part adds no names.
        """
        plain = functools.cache(lambda: {id(module) for _, module in self._walk("", lambda compiled: False)})
        return self._walk(prefix, lambda compiled: id(_uncompiled(compiled)) not in plain())

    def _walk(self, prefix: str, enters: Callable[["Module"], bool]) -> Iterator[tuple[str, "Module"]]:
        yield prefix, self
        for name, child in self._members(Module):
            if _uncompiled(child) is child or enters(child):
                yield from child._walk(_dotted(prefix, name), enters)

    def _tensors(
        self, choose: Callable[["Module", str, Tensor], bool], prefix: str = "", recurse: bool = True
    ) -> dict[str, Any]:
        return {
            _dotted(path, name): tensor
            for path, module in (self._tree(prefix) if recurse else [(prefix, self)])
            for name, tensor in module._members(Tensor)
            if choose(module, name, tensor)
        }

    def _state(self) -> dict[str, Tensor]:
        return self._tensors(
            lambda module, name, t: module._is_parameter(name, t) or module._persistent.get(name, False)
        )

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        return _distinct(dict(self._tree(prefix)))

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return _distinct(dict(self._members(Module)))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """A parameter that is tied under several names comes once."""
        return _distinct(self._tensors(Module._is_parameter, prefix, recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._tensors(lambda module, name, tensor: name in module._persistent, prefix, recurse))

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator["Module"]:
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self: M, fn: Callable[["Module"], object]) -> M:
        """Calls `fn` with each module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self: M, mode: bool = True) -> M:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: M) -> M:
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return zero_gradients(self.parameters())
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self: M, requires_grad: bool = True) -> M:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def to(
        self: M,
        *args: Device | str | DType | Tensor,
        device: Device | str | None = None,
        dtype: DType | None = None,
        non_blocking: bool = False,
    ) -> M:
        """Moves parameters and buffers, and converts the floating ones. A parameter stays the same tensor."""
        device, dtype = parse_target(args, device, dtype)
        buffers = self._tensors(lambda module, name, tensor: name in module._persistent)
        members = _core.Members(buffers, self._tensors(lambda module, name, tensor: isinstance(tensor, Parameter)))
        if dtype is not None:
            members.to(dtype)
        if device is not None:
            members.to(device)
        converted, modules = members.tensors(), dict(self._tree())
        fresh: dict[int, Tensor] = {}
        for path, old in buffers.items():
            owner, _, name = path.rpartition(".")
            if (converted[path].dtype, converted[path].device) != (old.dtype, old.device):
                setattr(modules[owner], name, fresh.setdefault(id(old), converted[path]))
        return self

    def cpu(self: M) -> M:
        return self.to("cpu")

    def cuda(self: M, device: int = 0) -> M:
        return self.to(f"cuda:{device}")

    def state_dict(self) -> dict[str, Tensor]:
        """The present values of parameters and persistent buffers.

        Later updates leave them alone, but an in-place op on an entry writes the module too.
        """
        return {name: _core.snapshot_of(tensor) for name, tensor in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> IncompatibleKeys:
        """Overwrites parameters and buffers in place: all of them, or on an error none."""
        for name, value in state_dict.items():
            if not isinstance(value, Tensor):
                raise TypeError(f'load_state_dict: "{name}" is not a tensor of warmfuse\'s; use from_dlpack')
        state = self._state()
        _core.Members(state).load_state_dict(dict(state_dict), strict)
        return IncompatibleKeys([k for k in state if k not in state_dict], [k for k in state_dict if k not in state])

    def extra_repr(self) -> str:
        return ""

    def half(self: M) -> M:
        return self.to(DType.float16)

    def bfloat16(self: M) -> M:
        return self.to(DType.bfloat16)

    def float(self: M) -> M:
        return self.to(DType.float32)

    def double(self: M) -> M:
        return self.to(DType.float64)

    def __repr__(self) -> str:
        lines = "".join(f"({name}): {child!r}\n" for name, child in self._members(Module))
        return f"{type(self).__name__}({self.extra_repr()}{lines and chr(10) + textwrap.indent(lines, '  ')})"


def _distinct(named: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, member in named.items():
        first.setdefault(id(member), (name, member))
    return iter(first.values())
