"""The optimizers whose rules are the engine's.

`foreach`, `fused` and `capturable` are hints for PyTorch. A step here is always one fused program that reads no value.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from .. import _core
from .._core import Error, Tensor
from .._modes import enable_grad
from .optimizer import Optimizer, Params, native_value

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "RAdam", "RMSprop"]


class _Native(Optimizer):
    """A parameter without a gradient is skipped, weight decay included."""

    #: The options that the rule takes, in its order.
    _OPTIONS: ClassVar[str]

    def _start(self, params: Params, differentiable: bool, **defaults: Any) -> None:
        if differentiable:
            raise Error(f"{type(self).__name__}: a step cannot be differentiated")
        Optimizer.__init__(self, params, defaults)

    def _native_options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {key: group[key] for key in self._OPTIONS.split()}

    def _add_to_rule(self, params: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        values = [native_value(key, value) for key, value in options.items()]
        if not self.param_groups:
            self._rule = self._RULE()
        self._rule.add_param_group(params, *values)

    def _store_state(self) -> None:
        """The rule has it."""

    def _fetch_state(self) -> None:
        """The rule has it."""

    @property
    def state(self) -> Mapping[Tensor, Mapping[str, Tensor]]:  # type: ignore[override]
        """That of each parameter that has had a step, as in `state_dict`. Only in-place ops can change it."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        entries: list[dict[str, Tensor]] = [{} for _ in parameters]
        for name, tensor in self._rule.state_dict().items():
            if name.startswith("state."):
                _, position, key = name.split(".", 2)
                entries[int(position)][key] = tensor
        pairs = zip(parameters, entries, strict=True)
        return types.MappingProxyType({key: types.MappingProxyType(own) for key, own in pairs if own["step"].item()})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters. A `closure` is called first, to compute the gradients, and its loss is returned."""
        loss = None if closure is None else enable_grad()(closure)()
        self._rule.step()
        return loss


class SGD(_Native):
    """Stochastic gradient descent."""

    _RULE = _core.SGD
    _OPTIONS = "lr momentum dampening weight_decay nesterov maximize"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        options = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        self._start(params, differentiable, **options, maximize=maximize)


class Adam(_Native):
    """Adam. Weight decay is added to the gradient, unless it is decoupled."""

    _RULE = _core.Adam
    _OPTIONS = "lr betas eps weight_decay amsgrad maximize decoupled_weight_decay"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        options = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        self._start(params, differentiable, **options, decoupled_weight_decay=decoupled_weight_decay)


class AdamW(_Native):
    """Adam with weight decay that shrinks the parameter directly."""

    _RULE = _core.AdamW
    _OPTIONS = "lr betas eps weight_decay amsgrad maximize"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        options = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        self._start(params, differentiable, **options)


class RMSprop(_Native):
    """Divides the gradient by the root of a moving average of its square."""

    _RULE = _core.RMSprop
    _OPTIONS = "lr alpha eps weight_decay momentum centered maximize"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered)
        self._start(params, differentiable, **options, maximize=maximize)


class Adagrad(_Native):
    """Divides the gradient by the root of the sum of its squares so far."""

    _RULE = _core.Adagrad
    _OPTIONS = "lr lr_decay weight_decay initial_accumulator_value eps maximize"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        options = dict(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps, maximize=maximize)
        self._start(params, differentiable, **options, initial_accumulator_value=initial_accumulator_value)


class Adadelta(_Native):
    """Scales the gradient by the size of recent changes over that of recent gradients."""

    _RULE = _core.Adadelta
    _OPTIONS = "lr rho eps weight_decay maximize"

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._start(params, differentiable, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)


class Adamax(_Native):
    """Adam that divides by a fading maximum of the gradient's magnitude."""

    _RULE = _core.Adamax
    _OPTIONS = "lr betas eps weight_decay maximize"

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        self._start(params, differentiable, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)


class RAdam(_Native):
    """Adam that trusts its average of squares only as far as there have been steps to estimate it."""

    _RULE = _core.RAdam
    _OPTIONS = "lr betas eps weight_decay decoupled_weight_decay maximize"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        self._start(params, differentiable, **options, decoupled_weight_decay=decoupled_weight_decay)


class Muon(_Native):
    """Momentum, made nearly orthogonal in bfloat16. It takes only whole matrices with dense gradients."""

    _RULE = _core.Muon
    _OPTIONS = "lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        options = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, eps=eps)
        self._start(
            params, False, **options, ns_coefficients=ns_coefficients, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn
        )
