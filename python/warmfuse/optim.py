"""Optimizers. A step inside a compiled function fuses with the backward pass."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar

from . import _core
from ._core import Error, Tensor
from .nn._module import zero_gradients

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "ParamGroup"]

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]


def _check_offered(key: str, value: object) -> None:
    """These options of PyTorch's would change the result, so they must not pass for a user's own keys."""
    if key in ("amsgrad", "maximize", "decoupled_weight_decay") and value:
        raise Error(f"the optimizers have no option {key}")


class ParamGroup(MutableMapping[str, Any]):
    """A group's parameters and options. Setting "lr" costs nothing; after any other, a capture is made again."""

    def __init__(self, rule: _core.Optimizer, index: int, options: Iterable[str], extra: dict[str, Any]) -> None:
        self._rule, self._index, self._options, self._extra = rule, index, tuple(options), extra

    def __getitem__(self, key: str) -> Any:
        if key not in self._options:
            return self._extra[key]
        if key == "lr":
            return self._rule.lr(self._index)
        if key == "betas":
            return self._rule.hyperparameter("beta1", self._index), self._rule.hyperparameter("beta2", self._index)
        value = self._rule.hyperparameter(key, self._index)
        return bool(value) if key == "nesterov" else value

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise Error("a group's parameters are fixed; use add_param_group")
        _check_offered(key, value)
        if key not in self._options:
            self._extra[key] = value
        elif key == "lr":
            self._rule.set_lr(value, self._index)
        elif key == "betas":
            first, second = value
            if not 0 <= second < 1:  # Before the first is set.
                raise Error(f"beta2 must lie in [0, 1), got {second}")
            self._rule.set_hyperparameter("beta1", first, self._index)
            self._rule.set_hyperparameter("beta2", second, self._index)
        else:
            self._rule.set_hyperparameter(key, float(value), self._index)

    def __delitem__(self, key: str) -> None:
        if key == "params" or key in self._options:
            raise Error(f'a group cannot do without "{key}"')
        del self._extra[key]

    def __iter__(self) -> Iterator[str]:
        return iter((*self._extra, *self._options))

    def __len__(self) -> int:
        return len(self._extra) + len(self._options)

    def __repr__(self) -> str:
        return repr({key: f"{len(value)} tensors" if key == "params" else value for key, value in self.items()})


class Optimizer(_core.Watched):
    """The base of SGD, Adam and AdamW. A parameter without a gradient is skipped, weight decay included."""

    _RULE: ClassVar[Any]
    _rule: Any

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        super().__init__()
        if isinstance(params, (Tensor, set)):
            raise TypeError("an optimizer takes an ordered collection of tensors, or of dicts")
        self.defaults = defaults
        self.param_groups: tuple[ParamGroup, ...] = ()
        self._held: list[tuple[Tensor, Tensor]] = []
        given: list[Any] = list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds "params" with options of their own."""
        params = param_group["params"]
        params = (params,) if isinstance(params, Tensor) else tuple(params)
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{type(self).__name__}: a parameter must be a warmfuse.Tensor, not {type(parameter)}")
        for key, value in param_group.items():
            _check_offered(key, value)
        options = [param_group.get(key, default) for key, default in self.defaults.items()]
        if self.param_groups:
            self._rule.add_param_group(params, *options)
        else:
            self._rule = self._RULE(params, *options)
        extra = {key: value for key, value in param_group.items() if key not in self.defaults} | {"params": params}
        self.param_groups += (ParamGroup(self._rule, len(self.param_groups), self.defaults, extra),)
        self._held += [(p, _core.another_handle(p)) for p in params]  # Module.to points the first elsewhere.
        self._note_change()

    def step(self) -> None:
        if not all(itertools.starmap(_core.is_same, self._held)):
            raise Error(f"{type(self).__name__}: the module has been converted or moved since; make a new optimizer")
        self._rule.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self._rule.zero_grad()
        else:
            zero_gradients(parameter for parameter, _ in self._held)

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the options ("param_groups.0.lr") and the state ("state.3.exp_avg")."""
        state: dict[str, Tensor] = self._rule.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Overwrites all of them, or on an error none."""
        self._rule.load_state_dict(dict(state_dict))


class SGD(Optimizer):
    """Stochastic gradient descent. A group that starts without momentum cannot gain it."""

    _RULE = _core.SGD

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params, dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        )


class Adam(Optimizer):
    """Adam. Weight decay is added to the gradient."""

    _RULE = _core.Adam

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))


class AdamW(Optimizer):
    """Adam with weight decay that shrinks the parameter directly."""

    _RULE = _core.AdamW

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))
