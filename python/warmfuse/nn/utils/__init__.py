"""Gradient clipping, and batches of sequences."""

from collections.abc import Iterable

from ... import _core
from ..._core import Tensor
from . import rnn as rnn

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients to a joint norm of at most `max_norm`, and returns the old norm."""
    return _core.clip_grad_norm_(_listed(parameters), max_norm, norm_type)


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limits each element of each gradient to [-clip_value, clip_value]."""
    _core.clip_grad_value_(_listed(parameters), clip_value)
