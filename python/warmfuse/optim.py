"""Optimizers. A step inside a compiled function fuses with the backward pass."""

import copyreg
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar

from . import _core, _group_keys
from ._core import Error, Tensor
from .nn._module import zero_gradients

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "ParamGroup"]

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]


def _check_offered(key: str, value: object) -> None:
    """These options of PyTorch's would change the result, so they must not pass for a user's own keys."""
    if key in ("amsgrad", "maximize", "decoupled_weight_decay") and value:
        raise Error(f"the optimizers have no option {key}")


def _check_ordered(params: object) -> None:
    if isinstance(params, (set, frozenset)):
        raise TypeError("an optimizer takes an ordered collection of tensors; a set has another order in each run")


class ParamGroup(MutableMapping[str, Any]):
    """A group's parameters and options. Setting "lr" costs nothing; after any other, a capture is made again."""

    def __init__(self, rule: _core.Optimizer, index: int, options: dict[str, Any], extra: dict[str, Any]) -> None:
        self._rule, self._index, self._extra = rule, index, extra
        self._options = options  # With the values that the group began with.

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


class _ParamGroups(list[ParamGroup]):
    """A list that only its optimizer changes."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("an optimizer's groups are fixed; use add_param_group")

    append = extend = insert = pop = remove = clear = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse


class Optimizer(_core.Watched):
    """The base of SGD, Adam and AdamW. A parameter without a gradient is skipped, weight decay included."""

    _RULE: ClassVar[Any]
    _rule: Any

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        super().__init__()
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an ordered collection of tensors, or of dicts")
        _check_ordered(params)
        self.defaults = defaults
        self.param_groups: list[ParamGroup] = _ParamGroups()
        given: list[Any] = list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds "params" with options of their own. Other keys are yours, and are saved unless they hold functions."""
        params = param_group["params"]
        _check_ordered(params)
        params = (params,) if isinstance(params, Tensor) else tuple(params)
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{type(self).__name__}: a parameter must be a warmfuse.Tensor, not {type(parameter)}")
        for key, value in param_group.items():
            _check_offered(key, value)
        options = {key: param_group.get(key, default) for key, default in self.defaults.items()}
        extra = {key: value for key, value in param_group.items() if key not in self.defaults} | {"params": params}
        self._add_group(options, extra)

    def _add_group(self, options: dict[str, Any], extra: dict[str, Any]) -> None:
        if self.param_groups:
            self._rule.add_param_group(extra["params"], *options.values())
        else:
            self._rule = self._RULE(extra["params"], *options.values())
        list.append(self.param_groups, ParamGroup(self._rule, len(self.param_groups), options, extra))
        self._note_change()

    def step(self) -> None:
        self._rule.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self._rule.zero_grad()
        else:
            zero_gradients(parameter for group in self.param_groups for parameter in group["params"])

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the options ("param_groups.0.lr"), your own keys and the state ("state.3.exp_avg")."""
        self._store_keys()
        state: dict[str, Tensor] = self._rule.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Overwrites all of them, or on an error none."""
        self._rule.load_state_dict(dict(state_dict))
        self._fetch_keys()

    def _store_keys(self) -> None:
        for index, group in enumerate(self.param_groups):
            own = {key: value for key, value in group._extra.items() if key != "params"}
            self._rule.set_group_keys(index, _group_keys.encode(own))

    def _fetch_keys(self) -> None:
        for index, group in enumerate(self.param_groups):
            texts = self._rule.group_keys(index)
            group._extra.update({key: _group_keys.decode(text) for key, text in texts.items() if key != "params"})

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name not in ("_rule", "param_groups")}
        groups = [(group._options, group._extra) for group in self.param_groups]
        state = attributes, groups, self._rule.state_dict()
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[dict[str, Any], list[Any], dict[str, Tensor]]) -> None:
        attributes, groups, tensors = state
        _core.Watched.__init__(self)
        vars(self).update(attributes, param_groups=_ParamGroups())
        for options, extra in groups:
            self._add_group(options, dict(extra))
        self._rule.load_state_dict(tensors)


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
