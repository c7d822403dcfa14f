"""Derivatives of any order, and ops with derivatives of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

from . import _core
from ._core import Error, Tensor
from ._creation import zeros_like
from ._dlpack import adopt
from ._modes import enable_grad as enable_grad
from ._modes import no_grad as no_grad
from ._modes import set_grad_enabled as set_grad_enabled
from ._trees import tensors_of

__all__ = ["Function", "FunctionCtx", "Variable", "backward", "checkpoint", "grad", "once_differentiable"]

P = ParamSpec("P")
R = TypeVar("R")
Tensors = Tensor | Sequence[Tensor]
Seeds = Tensor | Sequence[Tensor | None] | None


def _listed(given: Any) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, Tensor) else list(given)


@overload
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    *,
    materialize_grads: bool = False,
    allow_unused: Literal[False] = False,
) -> tuple[Tensor, ...]: ...
@overload
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    *,
    materialize_grads: bool = False,
    allow_unused: bool,
) -> tuple[Tensor | None, ...]: ...
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    *,
    materialize_grads: bool = False,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """The derivative of the sum of `outputs` by each of `inputs`. No leaf's `.grad` changes."""
    seeds = _listed(grad_outputs)
    listed, may_lack = _listed(inputs), allow_unused or materialize_grads
    found = _core.grad(_listed(outputs), listed, seeds, retain_graph, create_graph, may_lack)
    pairs = zip(found, listed, strict=True)
    return tuple(zeros_like(input) if materialize_grads and each is None else each for each, input in pairs)


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """One backward pass from several tensors. With `inputs`, no other leaf's `.grad` changes."""
    _core.backward(_listed(tensors), _listed(grad_tensors), retain_graph, create_graph, inputs)


class _VariableType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __call__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:
        return Tensor.detach(adopt(data)).requires_grad_(requires_grad)


class Variable(metaclass=_VariableType):
    """What older models call a tensor. `Variable(x)` is `x.detach()`."""


class _Results:
    """What a function returned, with its tensors taken out: one value, or a tuple or list of them."""

    _PLACE = object()

    def take(self, returned: object) -> list[Tensor]:
        self._kind: Any = type(returned) if isinstance(returned, (tuple, list)) else None
        values = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        self.values = [self._PLACE if isinstance(value, Tensor) else value for value in values]
        if tensors_of(self.values):
            raise TypeError("a function that returns several tensors must return them as one flat tuple")
        return [value for value in values if isinstance(value, Tensor)]

    def spread(self, tensors: list[Tensor]) -> list[Tensor | None]:
        remaining = iter(tensors)
        return [next(remaining) if value is self._PLACE else None for value in self.values]

    def rebuild(self, tensors: list[Tensor]) -> Any:
        values = [old if new is None else new for old, new in zip(self.values, self.spread(tensors), strict=True)]
        return values[0] if self._kind is None else getattr(self._kind, "_make", self._kind)(values)


def checkpoint(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `function` without saving its intermediate values: the backward pass computes them again."""
    results = _Results()
    rebuilt: R = results.rebuild(_core.checkpoint(lambda: results.take(function(*args, **kwargs))))
    return rebuilt


class FunctionCtx:
    """What a `Function`'s forward leaves for its backward. It takes any other attributes too."""

    needs_input_grad: tuple[bool, ...]

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `saved_tensors`. Inputs and outputs come back with their history."""
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant = outputs

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        """The name of `saved_tensors` in older models."""
        return self.saved_tensors

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the forward did not set ctx.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


class _Call:
    """One application of a Function. The backward node keeps it, so it holds neither inputs nor outputs."""

    def __init__(self, function: "type[Function]", args: tuple[Any, ...]) -> None:
        self.function = function
        self.is_tensor = [isinstance(argument, Tensor) for argument in args]
        self.ctx = FunctionCtx(tuple(isinstance(argument, Tensor) and argument.requires_grad for argument in args))
        self.results = _Results()
        self.saved: list[Tensor | int | None] = []
        self.snapshots: list[Tensor | int | None] = []
        self.is_constant: list[bool] = []

    def forward(self, args: tuple[Any, ...], inputs: list[Tensor]) -> list[Tensor]:
        ctx = self.ctx
        if self.function.setup_context is Function.setup_context:
            returned = self.function.forward(ctx, *args)
        else:
            returned = self.function.forward(*args)
            self.function.setup_context(ctx, args, returned)
        outputs = self.results.take(returned)
        positions = {id(tensor): i for i, tensor in reversed(list(enumerate(inputs + outputs)))}
        self.saved = [None if t is None else positions.get(id(t), t.detach()) for t in ctx.saved_tensors]
        # The backward reads what they hold now, and its writes go on to those.
        self.snapshots = [_core.snapshot_of(item) if isinstance(item, Tensor) else item for item in self.saved]
        self.is_constant = [any(output is constant for constant in ctx._constant) for output in outputs]
        ctx.saved_tensors = ctx._constant = ()
        return outputs

    def backward(self, inputs: list[Tensor], outputs: list[Tensor], grads: list[Tensor]) -> list[Tensor | None]:
        known = inputs + outputs
        self.ctx.saved_tensors = tuple(known[item] if isinstance(item, int) else item for item in self.snapshots)
        try:
            returned = self.function.backward(self.ctx, *self.results.spread(grads))
        finally:
            self.ctx.saved_tensors = ()
        name = self.function.__name__
        results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        count = len(self.is_tensor)
        if len(results) < count or any(extra is not None for extra in results[count:]):
            raise Error(f"{name}: backward returned {len(results)} gradients for {count} inputs")
        for i, (result, is_tensor) in enumerate(zip(results, self.is_tensor, strict=False)):
            if result is not None and not (is_tensor and isinstance(result, Tensor)):
                raise TypeError(f"{name}: the gradient of input {i} cannot be a {type(result).__name__}")
        return [result for result, is_tensor in zip(results, self.is_tensor, strict=False) if is_tensor]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` that cannot be differentiated. A pass with `create_graph` through it is an error."""

    @functools.wraps(backward)
    def call(*args: Any) -> Any:
        if _core.is_grad_enabled():
            raise Error(f"{backward.__qualname__}: is differentiable only once, so create_graph cannot go through it")
        return backward(*args)

    return call


class Function:
    """An op with a derivative of its own: define static `forward` and `backward` methods, and call `apply`.

    Both may read values and call other libraries. A backward that is written in ops can be differentiated again.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """Define this to write `forward` without a `ctx`."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("a Function must define backward")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        call = _Call(cls, args)
        inputs = [argument for argument in args if isinstance(argument, Tensor)]
        outputs = _core.call_custom(cls.__name__, lambda: call.forward(args, inputs), call.backward, inputs)
        return call.results.rebuild([o.detach() if c else o for o, c in zip(outputs, call.is_constant, strict=True)])
