"""The base of all optimizers, and their groups of parameters."""

import collections
import copyreg
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from .. import _core, _group_keys
from .._core import DType, Error, Tensor
from ..nn._module import zero_gradients

__all__ = ["Optimizer", "ParamGroup", "required"]

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Mapping[str, Any]]
ParamsT = Params  # Its name in PyTorch.

#: As a default, it makes each group give the option.
required = object()

#: Options that the engine keeps as several numbers.
_PARTS = {"betas": ("beta1", "beta2"), "ns_coefficients": ("ns_a", "ns_b", "ns_c")}
_SWITCHES = ("nesterov", "amsgrad", "maximize", "centered", "decoupled_weight_decay")
_SCALINGS = tuple(_core.MuonScaling.__members__)


def native_value(key: str, value: Any) -> Any:
    """An option as the engine takes it."""
    if key == "lr" and isinstance(value, Tensor):
        raise TypeError('lr must be a number, not a tensor; to change it later, set param_groups[i]["lr"]')
    if key != "adjust_lr_fn":
        return bool(value) if key in _SWITCHES else value
    if value is not None and value not in _SCALINGS:
        raise ValueError(f"adjust_lr_fn is {value!r}, and must be None or one of {_SCALINGS}")
    return _core.MuonScaling[value or "original"]


def _check_ordered(params: object) -> None:
    if isinstance(params, (set, frozenset)):
        raise TypeError("an optimizer takes an ordered collection of tensors; a set has another order in each run")


class ParamGroup(MutableMapping[str, Any]):
    """A group's parameters and options. Setting "lr" costs nothing; after any other, a capture is made again."""

    def __init__(self, rule: _core.Optimizer, index: int, options: dict[str, Any], extra: dict[str, Any]) -> None:
        self._rule, self._index, self._extra = rule, index, extra
        self._options = options  # With the values that the group began with.

    def __getitem__(self, key: str) -> Any:
        if isinstance(self._rule, _core.CustomOptimizer):
            self._rule.forbid_replay()
        if key not in self._options:
            return self._extra[key]
        if key == "lr":
            return self._rule.lr(self._index)
        if key in _PARTS:
            return tuple(self._rule.hyperparameter(part, self._index) for part in _PARTS[key])
        value = self._rule.hyperparameter(key, self._index)
        if key == "adjust_lr_fn":
            return _SCALINGS[int(value)] if value or self._options[key] else None
        return bool(value) if key in _SWITCHES else int(value) if key == "ns_steps" else value

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise Error("a group's parameters are fixed; use add_param_group")
        if key not in self._options:
            _check_own_key(type(self._rule), key, value)
            self._extra[key] = value
        elif key == "lr":
            self._rule.set_lr(float(value), self._index)
        elif key in _PARTS:
            old, new = self[key], list(zip(_PARTS[key], map(float, value), strict=True))
            try:
                for part, number in new:
                    self._rule.set_hyperparameter(part, number, self._index)
            except Error:
                self[key] = old
                raise
        else:
            self._rule.set_hyperparameter(key, float(native_value(key, value)), self._index)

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


def _check_own_key(rule: type, key: str, value: object) -> None:
    """These would change the result in PyTorch, so they must not pass for a user's own keys."""
    if rule is _core.AdamW and key == "decoupled_weight_decay" and not value:
        raise Error("AdamW's weight decay is always decoupled; use Adam")
    if rule is not _core.CustomOptimizer and key == "differentiable" and value:
        raise Error("an optimizer's step cannot be differentiated")


class _ParamGroups(list[ParamGroup]):
    """A list that only its optimizer changes."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("an optimizer's groups are fixed; use add_param_group")

    append = extend = insert = pop = remove = clear = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse


class Optimizer(_core.Watched):
    """For a rule of your own, derive from it as in PyTorch: pass it your defaults, and write `step`.

    What you keep in `state[parameter]` is saved with the rest.
    """

    _RULE: Any = _core.CustomOptimizer
    _rule: Any
    state: dict[Tensor, dict[str, Any]]

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        super().__init__()
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an ordered collection of tensors, or of dicts")
        _check_ordered(params)
        self.defaults = defaults
        self.param_groups: list[ParamGroup] = _ParamGroups()
        if self._RULE is _core.CustomOptimizer:
            self.state = collections.defaultdict(dict)
        given: list[Any] = list(params)
        if not given:
            raise Error(f"{type(self).__name__}: there are no parameters")
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds "params" with options of their own. Other keys are yours, and are saved unless they hold functions."""
        params = param_group["params"]
        _check_ordered(params)
        params = (params,) if isinstance(params, Tensor) else tuple(params)
        if params and all(isinstance(each, tuple) and len(each) == 2 for each in params):  # From `named_parameters`.
            param_group = {**param_group, "param_names": [name for name, _ in params]}
            params = tuple(parameter for _, parameter in params)
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{type(self).__name__}: a parameter must be a warmfuse.Tensor, not {type(parameter)}")
        # A model may keep a mask or indices as a parameter, which can never have a gradient.
        trained = [i for i, parameter in enumerate(params) if parameter.is_floating_point()]
        params = tuple(params[i] for i in trained)
        group = {**self.defaults, **param_group, "params": params}
        if "param_names" in group:
            group["param_names"] = [group["param_names"][i] for i in trained]
        for key, value in group.items():
            if value is required:
                raise ValueError(f'{type(self).__name__}: a group needs the option "{key}"')
            _check_own_key(self._RULE, key, value)
        options = self._native_options(group)
        self._add_group(options, {key: value for key, value in group.items() if key not in options})

    def _native_options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {"lr": group["lr"]} if isinstance(group.get("lr"), numbers.Real) else {}

    def _add_to_rule(self, params: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        if not self.param_groups:
            self._rule = self._RULE(type(self).__name__)
        self._rule.add_param_group(params, options.get("lr", 0))

    def _add_group(self, options: dict[str, Any], extra: dict[str, Any]) -> None:
        self._add_to_rule(extra["params"], options)
        list.append(self.param_groups, ParamGroup(self._rule, len(self.param_groups), options, extra))
        self._note_change()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self._rule.zero_grad()
        else:
            zero_gradients(parameter for group in self.param_groups for parameter in group["params"])

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the options ("param_groups.0.lr"), your own keys and the state ("state.3.exp_avg")."""
        self._store()
        state: dict[str, Tensor] = self._rule.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Overwrites all of them, or on an error none."""
        self._rule.load_state_dict(dict(state_dict))
        self._fetch()

    def _store(self) -> None:
        """Hands the engine what only Python has. A wrapper may have taken over another optimizer's groups."""
        for index, group in enumerate(self.param_groups):
            own = group._extra if getattr(group, "_rule", None) is self._rule else group
            self._rule.set_group_keys(index, _group_keys.encode({key: own[key] for key in own if key != "params"}))
        self._store_state()

    def _fetch(self) -> None:
        for index, group in enumerate(self.param_groups):
            own = group._extra if getattr(group, "_rule", None) is self._rule else group
            texts = self._rule.group_keys(index)
            own.update({key: _group_keys.decode(text) for key, text in texts.items() if key != "params"})
        self._fetch_state()

    def _places(self) -> Iterator[tuple[Tensor, int, int]]:
        return ((each, i, j) for i, group in enumerate(self.param_groups) for j, each in enumerate(group["params"]))

    def _store_state(self) -> None:
        places = list(self._places())
        if strays := self.state.keys() - {parameter for parameter, _, _ in places}:
            raise TypeError(f"cannot save the state under {strays.pop()!r}, which is no parameter; keep it in a group")
        for parameter, *place in places:
            state = self.state.get(parameter, {})
            tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and isinstance(key, str)}
            texts = _group_keys.encode(
                {key: value for key, value in state.items() if key not in tensors}, "a parameter's state"
            )
            entries = {f"own.{key}": tensor.detach() for key, tensor in tensors.items()}
            entries |= {f"keys.{key}": _core.from_bytes(text, [len(text)], DType.uint8) for key, text in texts.items()}
            self._rule.set_loose_state(*place, entries)

    def _fetch_state(self) -> None:
        self.state.clear()
        for parameter, *place in self._places():
            for name, tensor in self._rule.take_loose_state(*place).items():
                kind, _, key = name.partition(".")
                if kind == "keys":
                    self.state[parameter][key] = _group_keys.decode(tensor._bytes())
                else:
                    self.state[parameter][key] = (tensor if key == "step" else tensor.to(parameter.device)).clone()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.param_groups))})"

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name not in ("_rule", "param_groups")}
        groups = [(group._options, group._extra) for group in self.param_groups]
        state = attributes, groups, self._rule.state_dict()
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[dict[str, Any], list[Any], dict[str, Tensor]]) -> None:
        attributes, groups, tensors = state
        vars(self).update(attributes, param_groups=_ParamGroups())
        for options, extra in groups:
            self._add_group(options, dict(extra))
        self._rule.load_state_dict(tensors)
