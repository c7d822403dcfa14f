"""Schedules of the learning rate. A new rate compiles nothing. The formulas are those of warmfuse/lr_scheduler.h."""

import bisect
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._core import schedules
from ._cycles import CyclicLR, OneCycleLR
from ._scheduler import LRScheduler, checked, choice, for_each_group
from .optimizer import Optimizer

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

_Factor = Callable[[int], float]


_LRScheduler = LRScheduler  # Its name in many training scripts.


class _Formula(LRScheduler):
    """Makes each rate from the one before, so it keeps a change by other means."""

    #: Whether a constructor with `last_epoch` takes the groups' rates as they are.
    _RESUMES_AS_IT_IS = True

    def _start(self, optimizer: Optimizer, last_epoch: int, **options: Any) -> None:
        vars(self).update(options)
        self._schedule()  # For its checks.
        LRScheduler.__init__(self, optimizer, last_epoch)

    def _schedule(self) -> schedules.Schedule:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        if self._RESUMES_AS_IT_IS and self._step_count == 1 and self.last_epoch > 0:
            return self._rates()
        schedule = self._schedule()
        return [schedule.next(self.last_epoch, lr, base) for lr, base in zip(self._rates(), self.base_lrs, strict=True)]

    def _get_closed_form_lr(self) -> list[float]:
        return [self._schedule().at(self.last_epoch, base) for base in self.base_lrs]


class StepLR(_Formula):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    _RESUMES_AS_IT_IS = False
    step_size: int
    gamma: float

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._start(optimizer, last_epoch, step_size=step_size, gamma=gamma)

    def _schedule(self) -> schedules.Schedule:
        return schedules.step(self.step_size, self.gamma)


class MultiStepLR(_Formula):
    """Multiplies it by `gamma` at each milestone."""

    _RESUMES_AS_IT_IS = False
    milestones: list[int]
    gamma: float

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self._start(optimizer, last_epoch, milestones=list(milestones), gamma=gamma)

    def _schedule(self) -> schedules.Schedule:
        return schedules.multi_step(self.milestones, self.gamma)


class ExponentialLR(_Formula):
    """Multiplies it by `gamma` at each epoch."""

    gamma: float

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self._start(optimizer, last_epoch, gamma=gamma)

    def _schedule(self) -> schedules.Schedule:
        return schedules.exponential(self.gamma)


class ConstantLR(_Formula):
    """The first rate times `factor`, for `total_iters` epochs."""

    _RESUMES_AS_IT_IS = False
    factor: float
    total_iters: int

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._start(optimizer, last_epoch, factor=factor, total_iters=total_iters)

    def _schedule(self) -> schedules.Schedule:
        return schedules.constant(self.factor, self.total_iters)


class LinearLR(_Formula):
    """The first rate times a factor that moves evenly from one value to another in `total_iters` epochs."""

    start_factor: float
    end_factor: float
    total_iters: int

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._start(optimizer, last_epoch, start_factor=start_factor, end_factor=end_factor, total_iters=total_iters)

    def _schedule(self) -> schedules.Schedule:
        return schedules.linear(self.start_factor, self.end_factor, self.total_iters)


class PolynomialLR(_Formula):
    """The first rate times a power of the share of `total_iters` that is left."""

    total_iters: int
    power: float

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self._start(optimizer, last_epoch, total_iters=total_iters, power=power)

    def _schedule(self) -> schedules.Schedule:
        return schedules.polynomial(self.total_iters, self.power)


class CosineAnnealingLR(_Formula):
    """A cosine, which falls from the first rate to `eta_min` in `T_max` epochs."""

    T_max: int
    eta_min: float

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._start(optimizer, last_epoch, T_max=T_max, eta_min=eta_min)

    def _schedule(self) -> schedules.Schedule:
        return schedules.cosine(self.T_max, self.eta_min)


class CosineAnnealingWarmRestarts(_Formula):
    """Such falls, each from the first rate and `T_mult` times as long as the last. An epoch may be a fraction."""

    _RESUMES_AS_IT_IS = False
    T_0: int
    T_mult: int
    eta_min: float

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._start(optimizer, last_epoch, T_0=T_0, T_mult=T_mult, eta_min=eta_min)

    def _schedule(self) -> schedules.Schedule:
        return schedules.warm_restarts(self.T_0, self.T_mult, self.eta_min)


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(epoch)`. A callable object's attributes are saved, and a function is not."""

    def __init__(self, optimizer: Optimizer, lr_lambda: _Factor | Sequence[_Factor], last_epoch: int = -1) -> None:
        self.lr_lambdas: list[_Factor] = for_each_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _times_factors(self, rates: list[float]) -> list[float]:
        return [rate * float(factor(self.last_epoch)) for rate, factor in zip(rates, self.lr_lambdas, strict=True)]

    def get_lr(self) -> list[float]:
        return self._times_factors(self.base_lrs)

    def state_dict(self) -> dict[str, Any]:
        kept = [None if inspect.isroutine(each) else dict(vars(each)) for each in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": kept}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for factor, attributes in list(zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True)):
            if attributes is not None:
                vars(factor).update(attributes)
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})


class MultiplicativeLR(LambdaLR):
    """Multiplies the rate by `lr_lambda(epoch)` at each epoch."""

    def get_lr(self) -> list[float]:
        return self._rates() if self._step_count == 1 else self._times_factors(self._rates())


class ReduceLROnPlateau(LRScheduler):
    """Lowers the rates when a metric has stopped getting better."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if not factor < 1:
            raise ValueError(f"factor is {factor}, and must be below 1")
        self.optimizer = checked(optimizer)
        self.mode = choice("mode", mode, "min", "max")
        self.threshold_mode = choice("threshold_mode", threshold_mode, "rel", "abs")
        self.factor, self.patience, self.threshold, self.cooldown, self.eps = factor, patience, threshold, cooldown, eps
        self.min_lrs = for_each_group(optimizer, "min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, (list, tuple)) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = 0
        self.num_bad_epochs: int = 0
        self.cooldown_counter: int = 0
        self._last_lr = self._rates()

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        """Ends an epoch that had this metric."""
        schedules.forbid_replay()
        if self.default_min_lr is not None and len(self.min_lrs) != len(self.optimizer.param_groups):
            self.min_lrs = for_each_group(self.optimizer, "min_lr", self.default_min_lr)
        progress = self.best, self.num_bad_epochs, self.cooldown_counter
        options = self.mode == "min", self.patience, self.threshold, self.threshold_mode == "rel", self.cooldown
        given = (float(metrics), *progress, *options)
        lowers, self.best, self.num_bad_epochs, self.cooldown_counter = schedules.note_metric(*given)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        pairs = zip(self._rates(), self.min_lrs, strict=True)
        self._set_rates(
            schedules.lowered_rate(lr, self.factor, least, self.eps) if lowers else lr for lr, least in pairs
        )


class _Several(LRScheduler):
    def _take(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        if not schedulers:
            raise ValueError(f"{type(self).__name__} needs at least one scheduler")
        self.optimizer = optimizer or schedulers[0].optimizer
        if any(each.optimizer is not self.optimizer or isinstance(each, ReduceLROnPlateau) for each in schedulers):
            raise ValueError(f"{type(self).__name__} needs schedulers of one optimizer, and none that takes a metric")
        self._schedulers = list(schedulers)
        self._last_lr = self._rates()

    def _rewind(self) -> None:
        for scheduler in self._schedulers:
            scheduler._rewind()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for scheduler, state in list(zip(self._schedulers, state_dict["_schedulers"], strict=True)):
            scheduler.load_state_dict(state)
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})


class ChainedScheduler(_Several):
    """Steps each of several schedulers in turn."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._take(optimizer, schedulers)

    def step(self) -> None:  # type: ignore[override]
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()


class SequentialLR(_Several):
    """Follows one scheduler after another. At each milestone the next begins, from the first rates."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        self._take(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"SequentialLR needs one milestone fewer than its {len(schedulers)} schedulers")
        self._milestones = list(milestones)
        self.last_epoch = last_epoch + 1
        self._set_rates(group["initial_lr"] for group in optimizer.param_groups)
        super()._rewind()
        self._schedulers[bisect.bisect_right(milestones, 0)].step()
        self._last_lr = self._rates()

    def _rewind(self) -> None:
        self.last_epoch -= 1
        self._schedulers[bisect.bisect_right(self._milestones, 0)]._rewind()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        passed = bisect.bisect_right(self._milestones, self.last_epoch)
        scheduler = self._schedulers[passed]
        if passed > 0 and self._milestones[passed - 1] == self.last_epoch:
            self._begin(scheduler)
        else:
            scheduler.step()
        self._last_lr = self._rates()

    def _begin(self, scheduler: LRScheduler) -> None:
        if isinstance(scheduler, _Several):
            self._set_rates(group["initial_lr"] for group in self.optimizer.param_groups)
            scheduler.step()
        else:
            scheduler._step_count = 2  # It is past its constructor's step.
            scheduler.last_epoch = 0
            scheduler._set_rates(scheduler._get_closed_form_lr())
