"""The base of all schedulers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._core import schedules
from .optimizer import Optimizer


def checked(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a scheduler needs one of warmfuse's optimizers, not {type(optimizer)}")
    return optimizer


def for_each_group(optimizer: Optimizer, name: str, given: Any) -> list[Any]:
    count = len(checked(optimizer).param_groups)
    if isinstance(given, (list, tuple)) and len(given) != count:
        raise ValueError(f"{name} has {len(given)} items, and the optimizer {count} groups")
    return list(given) if isinstance(given, (list, tuple)) else [given] * count


def choice(name: str, given: str, *choices: str) -> str:
    if given not in choices:
        raise ValueError(f"{name} is {given!r}, and must be one of {choices}")
    return given


class LRScheduler:
    """Sets each group's rate for the next epoch at each `step`, which comes after the optimizer's.

    For a schedule of your own, derive from it and write `get_lr`, from `last_epoch` and `base_lrs`.
    """

    last_epoch: Any
    _last_lr: list[float]
    _step_count = 0
    _get_lr_called_within_step = True  # Schedules that were written for PyTorch warn unless it is.

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = checked(optimizer)
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(f'to go on from epoch {last_epoch}, each group needs its "initial_lr"')
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._step_count = 0
        self.step()

    def get_lr(self) -> list[float]:
        """The rates of the epoch that `step` is entering."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Goes to the next epoch, or to the one that is given."""
        schedules.forbid_replay()
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def _get_closed_form_lr(self) -> list[float]:
        return self.get_lr()

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[float]) -> None:
        for group, rate in list(zip(self.optimizer.param_groups, rates, strict=True)):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _rewind(self) -> None:
        """Takes back the step that its constructor took."""
        self.last_epoch -= 1
        self._step_count = 0

    def state_dict(self) -> dict[str, Any]:
        """All its attributes but the optimizer, whose state has the rates themselves."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)

    @contextlib.contextmanager
    def _restoring(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Loads `state`, and takes that back if the body of the `with` fails."""
        old = self.state_dict()
        try:
            self.load_state_dict({**old, **state})
            yield
        except BaseException:
            self.load_state_dict(old)
            raise
