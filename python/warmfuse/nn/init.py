"""Each function overwrites a tensor in place, with gradients off, and returns it."""

import math as _math

from .._core import Tensor as _Tensor
from .._core.init import *

# Their names in older models.
for (
    _name
) in "constant dirac eye kaiming_normal kaiming_uniform normal orthogonal uniform xavier_normal xavier_uniform".split():  # noqa: SIM905
    globals()[_name] = globals()[f"{_name}_"]


def _calculate_fan_in_and_fan_out(tensor: _Tensor) -> tuple[int, int]:
    """Private in PyTorch too, but many layers that are derived from its own call it."""
    if tensor.ndim < 2:
        raise ValueError(f"a fan needs at least 2 dimensions, got {list(tensor.shape)}")
    window = _math.prod(tensor.shape[2:])
    return tensor.size(1) * window, tensor.size(0) * window


def _calculate_correct_fan(tensor: _Tensor, mode: str) -> int:
    return _calculate_fan_in_and_fan_out(tensor)[("fan_in", "fan_out").index(mode.lower())]
