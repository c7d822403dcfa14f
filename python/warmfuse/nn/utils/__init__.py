"""Gradient clipping, normalised weights, and batches of sequences."""

from collections.abc import Iterable

from ... import _core
from ..._core import Error, Tensor
from ..._modes import no_grad
from . import parametrizations as parametrizations
from . import parametrize as parametrize
from . import rnn as rnn
from ._norms import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm

__all__ = [
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "remove_spectral_norm",
    "remove_weight_norm",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients to a joint norm of at most `max_norm`, and returns the old norm."""
    listed = _listed(parameters)
    if error_if_nonfinite and not all(each.grad is None or each.grad.isfinite().all() for each in listed):
        raise Error("clip_grad_norm_: a gradient is not finite")
    return _core.clip_grad_norm_(listed, float(max_norm), float(norm_type))


clip_grad_norm = clip_grad_norm_  # Its name in older scripts.


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Limits each element of each gradient to [-clip_value, clip_value]."""
    _core.clip_grad_value_(_listed(parameters), clip_value)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return _core.ops.cat([parameter.flatten() for parameter in parameters])


@no_grad()
def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copies the parts of `vec` into the parameters."""
    listed = list(parameters)
    for parameter, part in zip(listed, vec.split([each.numel() for each in listed]), strict=True):
        parameter.copy_(part.view(parameter.shape))
