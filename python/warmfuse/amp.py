"""Mixed precision."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from . import _core
from ._core import Device, DType, Tensor
from ._modes import autocast
from ._trees import map_leaves
from .cuda import is_available
from .optim import Optimizer

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

_COUNTS = ("growth_interval", "_growth_tracker")


class GradScaler(_core.Watched):
    """Keeps small gradients from vanishing in float16, and skips a step whose gradients are not finite.

    It reads no value, so it works in a compiled function. As `autocast` does, it applies on every device, whichever
    `device` is given.
    """

    def __init__(
        self,
        device: Device | str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__()
        Device(device)  # Which refuses what is no device.
        self._scaler = _core.GradScaler(init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    @overload
    def scale(self, outputs: Tensor) -> Tensor: ...
    @overload
    def scale(self, outputs: Iterable[Any]) -> Any: ...
    def scale(self, outputs: Tensor | Iterable[Any]) -> Any:
        """A tensor times the scale, or the same for each in a list, a tuple or another iterable."""
        if isinstance(outputs, Tensor):
            return self._scaler.scale(outputs)
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise TypeError(f"GradScaler: scale takes a tensor or an iterable of them, not {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the optimizer's gradients by the scale, as clipping needs. At most once between two updates."""
        self._scaler.unscale_(_rule_of(optimizer))

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales, unless that has been done, and calls `optimizer.step`, which changes nothing after an overflow.

        For an optimizer that is written in Python it reads whether there was one, and then leaves the call out.
        """
        rule, results = _rule_of(optimizer), []
        step: Any = optimizer.step
        is_custom = isinstance(rule, _core.CustomOptimizer)
        self._scaler.step(
            rule, lambda: results.append(None if is_custom and rule.step_is_skipped() else step(*args, **kwargs))
        )
        return results[0]

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjusts the scale after the steps of all optimizers, or sets it."""
        if new_scale is None:
            self._scaler.update()
        else:
            self._scaler.update(new_scale)

    def is_enabled(self) -> bool:
        return self._scaler.is_enabled()

    def get_scale(self) -> float:
        """Reads the scale, as `item` does."""
        return self._scaler.get_scale()

    def get_growth_factor(self) -> float:
        return self._scaler.get_growth_factor()

    def get_backoff_factor(self) -> float:
        return self._scaler.get_backoff_factor()

    def get_growth_interval(self) -> int:
        return self._scaler.get_growth_interval()

    def set_growth_factor(self, new_factor: float) -> None:
        self._scaler.set_growth_factor(new_factor)

    def set_backoff_factor(self, new_factor: float) -> None:
        self._scaler.set_backoff_factor(new_factor)

    def set_growth_interval(self, new_interval: int) -> None:
        self._scaler.set_growth_interval(new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The same as PyTorch's, so either loads the other's. It is empty if the scaler is not enabled."""
        return {key: int(value) if key in _COUNTS else value for key, value in self._scaler.state_dict().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._scaler.load_state_dict(dict(state_dict))

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {name: value for name, value in vars(self).items() if name != "_scaler"}, self.state_dict()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        attributes, numbers = state
        GradScaler.__init__(self, enabled=bool(numbers))
        vars(self).update(attributes)
        self.load_state_dict(numbers)


def _rule_of(optimizer: Optimizer) -> Any:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"GradScaler: needs one of warmfuse's optimizers, not {type(optimizer)}")
    return optimizer._rule


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str | None = None, cast_inputs: DType | None = None
) -> Any:
    """For a Function's `forward`. With `cast_inputs`, autocast converts the inputs to that, and is then off."""
    if fwd is None:
        return functools.partial(custom_fwd, cast_inputs=cast_inputs)

    def convert(leaf: Any) -> Any:
        is_narrow = isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype is not DType.float64
        return leaf.to(cast_inputs) if is_narrow else leaf

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        converts = cast_inputs is not None and _core.is_autocast_enabled()
        ctx._autocast = autocast(enabled=_core.is_autocast_enabled() and not converts)
        with ctx._autocast:
            return fwd(ctx, *(map_leaves(convert, args) if converts else args))

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str | None = None) -> Any:
    """For its `backward`, which then runs under the autocast that the forward had."""
    if bwd is None:
        return custom_bwd

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        with ctx._autocast:
            return bwd(ctx, *grads)

    return backward


class _CudaAutocast(autocast):
    def __init__(self, enabled: bool = True, dtype: DType = DType.float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled and is_available())


class _CudaScaler(GradScaler):
    def __init__(self, *args: Any, enabled: bool = True, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs, enabled=enabled and is_available())  # type: ignore[misc]


#: The members of `warmfuse.cuda.amp`. As in PyTorch, they are off without a GPU.
FOR_CUDA = dict(autocast=_CudaAutocast, GradScaler=_CudaScaler, custom_fwd=custom_fwd, custom_bwd=custom_bwd)
