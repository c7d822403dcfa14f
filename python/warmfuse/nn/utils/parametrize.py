"""A parameter or buffer as a function of other tensors, which are trained in its place."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ..._core import Tensor
from ..._modes import no_grad
from .._containers import ModuleDict, ModuleList
from .._members import Parameter, kind_of, uncompiled
from .._module import Module
from ._computed import plain_class, set_computed

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "type_before_parametrizations",
]

M = TypeVar("M", bound=Module)
_cache = contextvars.ContextVar[dict[Module, Tensor] | None]("cache", default=None)


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within it, each parametrized tensor is computed once."""
    outer = _cache.get()
    token = _cache.set({} if outer is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


class ParametrizationList(ModuleList):
    """The functions of one tensor, and what the first is applied to: `original`, or `original0`, `original1`, ..."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        self.unsafe = unsafe
        parts = self._inverse(original)
        self.is_tensor = isinstance(parts, Tensor)
        self.ntensors = 1 if self.is_tensor else len(parts)
        if self.is_tensor:  # It stays the same object, for an optimizer that has it already.
            if parts is not original:
                original.data = parts.detach().clone()
            parts = [original]
        elif isinstance(original, Parameter):
            parts = [Parameter(part.detach().clone(), original.requires_grad) for part in parts]
        register = self.register_parameter if isinstance(original, Parameter) else self.register_buffer
        for name, part in zip(self._original_names(), parts, strict=True):
            register(name, part)

    def _original_names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    @no_grad()
    def _inverse(self, value: Any) -> Any:
        for module in reversed(list(self)):
            if hasattr(module, "right_inverse"):
                with contextlib.suppress(NotImplementedError):
                    value = module.right_inverse(value)
        return value

    @no_grad()
    def right_inverse(self, value: Tensor) -> None:
        """Sets the originals so that they give `value`."""
        if not all(hasattr(module, "right_inverse") for module in self):
            raise RuntimeError("to assign to a parametrized tensor, each parametrization needs a right_inverse")
        parts = self._inverse(value)
        for name, part in zip(self._original_names(), [parts] if self.is_tensor else parts, strict=True):
            getattr(self, name).copy_(part)

    def forward(self) -> Any:
        first, *others = self
        value = first(*(getattr(self, name) for name in self._original_names()))
        for module in others:
            value = module(value)
        return value


class _Parametrized:
    def read(self, module: Module, name: str) -> Any:
        functions, cache = module.parametrizations[name], _cache.get()
        if cache is None:
            return functions()
        if functions not in cache:
            cache[functions] = functions()
        return cache[functions]

    def write(self, module: Module, name: str, value: Any) -> None:
        module.parametrizations[name].right_inverse(value)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    found = getattr(module, "parametrizations", None)
    return isinstance(found, ModuleDict) and (len(found) > 0 if tensor_name is None else tensor_name in found)


def type_before_parametrizations(module: Module) -> Any:
    return plain_class(module)


def _check_result(result: object, like: tuple[object, ...]) -> None:
    found = (result.dtype, result.shape) if isinstance(result, Tensor) else type(result)
    if found != like:
        raise ValueError(f"register_parametrization: it turns {like} into {found}; if that is meant, pass unsafe=True")


def register_parametrization(module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> M:
    """From now on the attribute is `parametrization` of what it was. Its `right_inverse`, if any, gives the start."""
    owner = uncompiled(module)
    parametrization.train(owner.training)
    if is_parametrized(owner, tensor_name):
        if not unsafe:
            present = getattr(owner, tensor_name)
            _check_result(parametrization(present), (present.dtype, present.shape))
        owner.parametrizations[tensor_name].append(parametrization)
        return module
    original = vars(owner).get(tensor_name)
    if original is None or kind_of(owner, tensor_name) not in ("parameter", "buffer"):
        raise ValueError(f'register_parametrization: the module has no parameter or buffer "{tensor_name}"')
    like = original.dtype, original.shape
    functions = ParametrizationList([parametrization], original, unsafe)
    if not unsafe:
        _check_result(functions(), like)
    delattr(owner, tensor_name)
    if not is_parametrized(owner):
        owner.parametrizations = ModuleDict()
    owner.parametrizations[tensor_name] = functions
    set_computed(owner, tensor_name, _Parametrized())
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """The attribute is a plain tensor again: with its present value, or else with that of its original."""
    owner = uncompiled(module)
    if not is_parametrized(owner, tensor_name):
        raise ValueError(f'remove_parametrizations: "{tensor_name}" is not parametrized')
    functions = owner.parametrizations[tensor_name]
    if not (functions.is_tensor or leave_parametrized):
        raise ValueError(f'remove_parametrizations: "{tensor_name}" has several originals, so it keeps its value')
    tensor = first = getattr(functions, functions._original_names()[0])
    if leave_parametrized:
        value = functions().detach().clone()
        if functions.is_tensor:
            tensor.data = value
        else:
            tensor = Parameter(value, first.requires_grad) if isinstance(first, Parameter) else value
    set_computed(owner, tensor_name, None)
    del owner.parametrizations[tensor_name]
    if not is_parametrized(owner):
        del owner.parametrizations
    (owner.register_parameter if isinstance(tensor, Parameter) else owner.register_buffer)(tensor_name, tensor)
    return module
