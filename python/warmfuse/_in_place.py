"""The in-place forms of ops, each made from the op itself."""

from collections.abc import Callable
from typing import Any

from . import _core
from ._core import DType, Error, Tensor
from ._creation import full
from ._modes import enable_grad

# The engine binds those that training loops call most.
_ELEMENTS = """
    abs addcdiv addcmul bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min cos cumsum div eq
    erf exp exp2 expm1 floor floor_divide ge gt index_add le lerp log log10 log1p log2 logical_and logical_not
    logical_or logical_xor lt masked_fill ne neg pow reciprocal relu remainder round rsqrt scatter_add sigmoid sign sin
    sqrt square tan tanh tril triu trunc
""".split()  # noqa: SIM905
_SHAPES = ["squeeze", "t", "transpose", "unsqueeze"]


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


def bernoulli_(self: Tensor, p: Tensor | float = 0.5) -> Tensor:
    """Sets each element to 1 with probability `p`, and otherwise to 0."""
    chances = p.detach() if isinstance(p, Tensor) else full((), p, dtype=DType.float64, device=self.device)
    return self.copy_(_core.bernoulli(chances.expand(self.shape)))


METHODS: dict[str, object] = {
    **{f"{name}_": _changing_elements(name) for name in _ELEMENTS},
    **{f"{name}_": _changing_shape(name) for name in _SHAPES},
    "bernoulli_": bernoulli_,
}
