"""The schedules that raise the rate and lower it again, and move the momentum the other way."""

import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from .._core import schedules
from ._scheduler import LRScheduler, checked, choice, for_each_group
from .optimizer import Optimizer

_MODES = ("triangular", "triangular2", "exp_range")  # In the order of the engine's.


def _check_momentum(optimizer: Optimizer, cycle_momentum: bool) -> None:
    if cycle_momentum and not {"momentum", "betas"} & checked(optimizer).defaults.keys():
        raise ValueError(f"{type(optimizer).__name__} has no momentum to cycle; pass cycle_momentum=False")


def _set_momentum(group: MutableMapping[str, Any], momentum: float) -> None:
    if "betas" in group:
        group["betas"] = momentum, *group["betas"][1:]
    else:
        group["momentum"] = momentum


class OneCycleLR(LRScheduler):
    """Rises to `max_lr` and falls far below its start. With `cycle_momentum`, each step is captured anew."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
            total_steps = epochs * steps_per_epoch
        _check_momentum(optimizer, cycle_momentum)
        self.total_steps = total_steps
        self.cycle_momentum = cycle_momentum
        self._phases = pct_start, choice("anneal_strategy", anneal_strategy, "cos", "linear") == "cos", three_phase
        given = dict(max_lr=max_lr, base_momentum=base_momentum, max_momentum=max_momentum)
        columns = {name: for_each_group(optimizer, name, value) for name, value in given.items()}
        for index, group in enumerate(optimizer.param_groups if last_epoch == -1 else []):
            group.update({name: column[index] for name, column in columns.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        def value(group: Mapping[str, Any], start: str, peak: str, end: str) -> float:
            return schedules.one_cycle(
                self.last_epoch, self.total_steps, *self._phases, group[start], group[peak], group[end]
            )

        for group in self.optimizer.param_groups if self.cycle_momentum else []:
            _set_momentum(group, value(group, "max_momentum", "base_momentum", "max_momentum"))
        # The rate after the last step is not used, and a line may take it below 0.
        return [max(value(group, "initial_lr", "max_lr", "min_lr"), 0) for group in self.optimizer.param_groups]


class CyclicLR(LRScheduler):
    """Goes from `base_lr` towards `max_lr` and back, again and again. A `scale_fn` takes the place of `mode`."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        _check_momentum(optimizer, cycle_momentum)
        self.mode = choice("mode", mode, *_MODES) if scale_fn is None else _MODES[0]
        self.scale_mode = choice("scale_mode", scale_mode, "cycle", "iterations")
        self.gamma, self.cycle_momentum = gamma, cycle_momentum
        self._steps, self._scale_fn = (step_size_up, step_size_down), scale_fn
        self.max_lrs = for_each_group(optimizer, "max_lr", max_lr)
        self.base_momentums = for_each_group(optimizer, "base_momentum", base_momentum)
        self.max_momentums = for_each_group(optimizer, "max_momentum", max_momentum)
        self.base_lrs = lowest = for_each_group(optimizer, "base_lr", base_lr)
        self._place(0)  # For its checks.
        for group, rate in zip(optimizer.param_groups if last_epoch == -1 else [], lowest, strict=False):
            group["lr"] = rate
        super().__init__(optimizer, last_epoch)
        self.base_lrs = lowest

    def _place(self, epoch: float) -> tuple[float, float, float]:
        return schedules.cycle_place(epoch, *self._steps, _MODES.index(self.mode), self.gamma)

    def get_lr(self) -> list[float]:
        cycle, share, scale = self._place(self.last_epoch)
        if self._scale_fn is not None:
            scale = self._scale_fn(int(cycle) if self.scale_mode == "cycle" else self.last_epoch)
        momenta = zip(self.optimizer.param_groups, self.base_momentums, self.max_momentums, strict=True)
        for group, low, high in momenta if self.cycle_momentum else []:
            _set_momentum(group, high - (high - low) * share * scale)
        return [low + (high - low) * share * scale for low, high in zip(self.base_lrs, self.max_lrs, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """A callable object's attributes are saved, and a function is not."""
        is_object = self._scale_fn is not None and not inspect.isroutine(self._scale_fn)
        return super().state_dict() | {"_scale_fn": dict(vars(self._scale_fn)) if is_object else None}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict["_scale_fn"] is not None:
            vars(self._scale_fn).update(state_dict["_scale_fn"])
        super().load_state_dict({**state_dict, "_scale_fn": self._scale_fn})
