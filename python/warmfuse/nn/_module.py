"""The base of all modules."""

import builtins
import functools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _core
from .._core import Device, DType, Error, Tensor
from .._creation import zeros_like
from .._dlpack import adopt
from .._jit import compile
from .._methods import parse_target
from . import _state_dict
from ._hooks import Hook, RemovableHandle, add_hook, call_with_hooks
from ._members import (
    Buffer,
    Kind,
    Parameter,
    Table,
    check_member,
    distinct,
    dotted,
    kind_of,
    member_at,
    members,
    register,
    set_path,
    tensors,
    tree,
    uncompiled,
)
from ._state_dict import IncompatibleKeys as IncompatibleKeys

M = TypeVar("M", bound="Module")
_ABSENT = object()
_call = _core.ModuleBase._call  # Looking it up on a module would bind a new method for each call.


def zero_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        grad = parameter.grad
        if grad is not None and grad._is_writable():
            grad.detach_().zero_()
        elif grad is not None:
            parameter.grad = zeros_like(parameter)


def _is_unchanged(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, (int, float, str)) and repr(old) == repr(new))


class Module(_core.ModuleBase):
    """Derive from it, assign parameters and modules to attributes, and define `forward`.

    A function with `capture="once"` is recorded again after an attribute of a module that it uses has been set.
    """

    forward: Callable[..., Any]
    _version = 1  # Of the class's entries in a state dict.
    _added_later: tuple[str, ...] = ()  # Tensors that a state dict of an earlier version may lack.
    _persistent: dict[str, bool]  # Has a key for each buffer.
    _vacant: Mapping[str, Kind] = {}  # What the attributes that are None stand for.
    _lent_parameters: frozenset[str] = frozenset()  # Those in whose places `functional_call` has put other tensors.
    _own_hooks: tuple[Hook, ...] = ()
    _call_with_hooks = call_with_hooks  # `_call` calls it in place of `forward` while there are hooks.

    def __new__(cls: builtins.type[M], *args: Any, **kwargs: Any) -> M:
        module = super().__new__(cls)
        vars(module)["_persistent"] = {}
        return module

    def __init__(self) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self, self.forward, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("training", "_module_path"):
            attributes = vars(self)
            old = attributes.get(name, _ABSENT)
            if _is_unchanged(old, value):
                return
            check_member(self, name, old, value)
            self._note_change()
            kind = kind_of(self, name)
            if value is None and kind is not None:
                attributes["_vacant"] = {**self._vacant, name: kind}
            if isinstance(value, (Parameter, Buffer, Module)):
                if kind is None:
                    attributes.pop(name, None)  # Members are in the order in which they became members.
                self._persistent.pop(name, None)
            if isinstance(value, Buffer):
                self._persistent[name] = value.persistent
            if isinstance(value, Parameter):
                _core.collective._shard_in_scope(value)
        super().__setattr__(name, bool(value) if name == "training" else value)
        if isinstance(value, Module) and uncompiled(value) is not self:
            set_path(value, dotted(self._module_path, name))

    def __delattr__(self, name: str) -> None:
        self._note_change()
        super().__delattr__(name)
        self._persistent.pop(name, None)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return blank, (type(self), self.training), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if isinstance(attributes, tuple):  # As stored files may have it.
            attributes, self.training = attributes
        vars(self).update(attributes, _persistent=dict(attributes["_persistent"]))
        set_path(self, self._module_path)
        self._mark_hooked(bool(self._own_hooks))

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(f'register_parameter: "{name}" is a {type(param).__name__}, not a Parameter')
        register(self, name, "parameter", param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not trained. It is saved if it is `persistent`."""
        tensor = adopt(tensor)
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f'register_buffer: "{name}" is a {type(tensor).__name__}, not a tensor')
        if isinstance(tensor, Parameter):
            tensor = Buffer(tensor)
        if tensor is not None:
            _core.pin(tensor)
        register(self, name, "buffer", tensor)
        self._persistent[name] = persistent

    def add_module(self, name: str, module: "Module | None") -> None:
        register(self, name, "module", None if module is None else as_module(name, module))

    register_module = add_module

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before each call. Unless it returns None, its result replaces the arguments."""
        return add_hook(self, Hook(hook, "before", with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args, output)` after each call. Unless it returns None, that replaces the output."""
        return add_hook(self, Hook(hook, "after", with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_output)` before the module's backward. It may return another `grad_output`."""
        return add_hook(self, Hook(hook, "before_backward"), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_input, grad_output)` after it. It may return another `grad_input`."""
        return add_hook(self, Hook(hook, "after_backward"), prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Refused: PyTorch gives such a hook the gradients of the module's last op, which is fused here."""
        raise Error("register_backward_hook shows the inside of PyTorch's ops; use register_full_backward_hook")

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Calls `hook(module, state_dict, prefix, local_metadata)` once the module's entries are there."""
        return add_hook(self, Hook(hook, "after_save"))

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Calls `hook(module, state_dict, prefix, ...)`, which may change the entries that are about to be loaded."""
        return add_hook(self, Hook(hook, "before_load"))

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> RemovableHandle:
        return self.register_load_state_dict_pre_hook(hook if with_module else functools.partial(_but_first, hook))

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Calls `hook(module, incompatible_keys)` after loading."""
        return add_hook(self, Hook(hook, "after_load"))

    def get_submodule(self, target: str) -> Any:
        """By its dotted name."""
        return member_at(self, target, "module") if target else self

    def set_submodule(self, target: str, module: "Module", strict: bool = False) -> None:
        """With `strict`, there must be one to replace."""
        path, _, name = target.rpartition(".")
        if strict or hasattr(self.get_submodule(path), name):
            self.get_submodule(target)
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Any:
        return member_at(self, target, "parameter")

    def get_buffer(self, target: str) -> Any:
        return member_at(self, target, "buffer")

    @property
    def _modules(self) -> MutableMapping[str, Any]:
        return Table(self, "module")

    @property
    def _parameters(self) -> MutableMapping[str, Any]:
        return Table(self, "parameter")

    @property
    def _buffers(self) -> MutableMapping[str, Any]:
        return Table(self, "buffer")

    def named_modules(
        self, memo: None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        if memo is not None:
            raise TypeError("named_modules: takes no memo")
        return distinct(tree(self, prefix), remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return distinct(members(self, Module))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """A parameter that is tied under several names comes once, unless `remove_duplicate` is off."""
        return distinct(tensors(self, "parameter", prefix, recurse).items(), remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return distinct(tensors(self, "buffer", prefix, recurse).items(), remove_duplicate)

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
        memory_format: object = None,
    ) -> M:
        """Moves parameters and buffers, and converts the floating ones. A parameter stays the same tensor.

        `memory_format` is a hint for PyTorch: convolutions choose their layouts themselves.
        """
        device, dtype = parse_target(args, device, dtype)
        buffers = tensors(self, "buffer")
        parameters: dict[str, Tensor] = {
            name: each for name, each in tensors(self, "parameter").items() if isinstance(each, Parameter)
        }
        held = _core.Members(buffers, parameters)
        if dtype is not None:
            held.to(dtype)
        if device is not None:
            held.to(device)
        converted, modules = held.tensors(), dict(tree(self))
        fresh: dict[int, Tensor] = {}
        for path, old in buffers.items():
            owner, _, name = path.rpartition(".")
            if (converted[path].dtype, converted[path].device) != (old.dtype, old.device):
                setattr(modules[owner], name, fresh.setdefault(id(old), converted[path]))
        return self

    def cpu(self: M) -> M:
        return self.to("cpu")

    def cuda(self: M, device: Device | str | int | None = None) -> M:
        return self.to(device if isinstance(device, (Device, str)) else f"cuda:{device or 0}")

    def compile(self, **options: Any) -> None:
        """Compiles its `forward` in place. The options are those of `warmfuse.compile`."""
        self.forward = compile(self.forward, **options)

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The present values of parameters and persistent buffers.

        Later updates leave them alone, but an in-place op on an entry writes the module too.
        """
        state: dict[str, Any] = _state_dict.save(self, destination, prefix, keep_vars)
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _state_dict.save_own(self, destination, prefix, keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Overwrites parameters and buffers in place: all of them, or on an error none.

        A module with a `_load_from_state_dict` of its own is written earlier, when that runs.
        """
        return _state_dict.load(self, state_dict, strict, assign, Module._load_from_state_dict)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        writes = _state_dict.Writes()
        writes.match(self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        writes.run()

    def _get_name(self) -> str:
        return type(self).__name__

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

    def type(self: M, dst_type: DType) -> M:
        """`to(dst_type)`. Unlike PyTorch's, it leaves integers and bools as they are."""
        return self.to(dtype=dst_type)

    def __repr__(self) -> str:
        lines = "".join(f"({name}): {child!r}\n" for name, child in self._modules.items())
        return f"{self._get_name()}({self.extra_repr()}{lines and chr(10) + textwrap.indent(lines, '  ')})"


def blank(kind: type[M], training: bool) -> M:
    """What a pickled module is before it gets its attributes."""
    module = kind.__new__(kind)
    module.training = training
    return module


def _but_first(function: Callable[..., Any], first: object, *args: Any) -> Any:
    return function(*args)


class _Stateless(Module):
    """A layer of PyTorch's that only calls a tensor's methods, as those of einops do."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.layer)


def as_module(name: object, value: Any) -> Module:
    if isinstance(value, Module):
        return value
    if type(value).__module__.startswith("einops.") and not value.state_dict():
        return _Stateless(value)
    raise TypeError(f'"{name}" is a {type(value).__module__}.{type(value).__name__}, not a Module of warmfuse\'s')
