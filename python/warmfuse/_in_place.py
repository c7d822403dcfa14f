"""The in-place forms of ops, each made from the op itself."""

from collections.abc import Callable
from typing import Any

from . import _core
from ._core import DType, Error, Generator, Tensor
from ._creation import randint_like
from ._modes import enable_grad

# The engine binds those that training loops call most.
_ELEMENTS = """
    abs absolute acos acosh addbmm addcdiv addcmul addmm addmv addr arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh baddbmm bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh cumprod cumsum deg2rad digamma div divide eq erf
    erfc erfinv exp exp2 expm1 fix floor floor_divide fmod frac ge greater greater_equal gt heaviside hypot index_add
    index_fill index_reduce le lerp less less_equal lgamma log log10 log1p log2 logical_and logical_not logical_or
    logical_xor logit lt masked_fill masked_scatter multiply nan_to_num ne neg negative not_equal pow rad2deg reciprocal
    relu remainder round rsqrt scatter scatter_add scatter_reduce sgn sigmoid sign sin sinc sinh sqrt square subtract
    tan tanh tril triu true_divide trunc xlogy
""".split()  # noqa: SIM905
_SHAPES = ["squeeze", "swapaxes", "swapdims", "t", "transpose", "unsqueeze"]


def _changing_elements(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._update(f"{name}_", lambda: getattr(self, name)(*args, **kwargs))

    return method


def _changing_shape(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_leaf and not self._has_base():
            if self.requires_grad and _core.is_grad_enabled():
                raise Error(f"{name}_: cannot change a leaf that requires a gradient; use no_grad()")
            self.data = getattr(self.data, name)(*args, **kwargs)
            return self
        with enable_grad():  # The object goes on as a view of what it was, with that one's history.
            view = getattr(self, name)(*args, **kwargs)
        if self.retains_grad:
            view.retain_grad()
        _core.rebind(self, view)
        return self

    return method


def random_(self: Tensor, low: int | None = None, to: Any = ..., *, generator: Generator | None = None) -> Tensor:
    """`random_(to)`, or `random_(low, to)`: uniform integers in [low, to). By default, from 0 to the greatest."""
    if to is ...:
        low, to = 0, low
    if to is None:
        exact = 2 / _core.finfo(self.dtype).eps if self.dtype.is_floating_point else None
        to = 2 if self.dtype is DType.bool else min(int(exact or _core.iinfo(self.dtype).max) + 1, 2**63 - 1)
    return self.copy_(randint_like(self, low or 0, to, generator=generator))


def fill_diagonal_(self: Tensor, fill_value: float) -> Tensor:
    """For a matrix."""
    if self.ndim != 2:
        raise Error(f"fill_diagonal_: needs a matrix, got {list(self.shape)}")
    self.diagonal().fill_(fill_value)
    return self


METHODS: dict[str, object] = {
    **{f"{name}_": _changing_elements(name) for name in _ELEMENTS},
    **{f"{name}_": _changing_shape(name) for name in _SHAPES},
    "fill_diagonal_": fill_diagonal_,
    "random_": random_,
}
