"""Weight and spectral normalisation as parametrizations."""

import functools
from typing import Any, TypeVar

from ..._core import Tensor
from ..._core import functional as F
from .._module import Module
from ._norms import as_matrix, dim_of_outputs, first_vectors, iterate, length_of, with_length
from .parametrize import register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)
_FIRST_ITERATIONS = 15  # PyTorch's.


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return with_length(weight_g, weight_v, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return length_of(weight, self.dim), weight


def _rename_old_keys(name: str, module: Module, state: dict[str, Any], prefix: str, *args: object) -> None:
    for index, old in enumerate((f"{prefix}{name}_g", f"{prefix}{name}_v")):
        if old in state:
            state[f"{prefix}parametrizations.{name}.original{index}"] = state.pop(old)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Trains a weight's length apart from its direction. It also loads the keys of `nn.utils.weight_norm`."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(functools.partial(_rename_old_keys, name))
    return module


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            matrix = as_matrix(weight.detach(), dim)
            for name, vector in zip(("_u", "_v"), first_vectors(matrix, eps), strict=True):
                self.register_buffer(name, vector)
            iterate(matrix, self._u, self._v, _FIRST_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Any:
        if weight.ndim == 1:
            return F.normalize(weight, 2, 0, self.eps)
        matrix = as_matrix(weight, self.dim)
        iterate(matrix, self._u, self._v, self.n_power_iterations if self.training else 0, self.eps)
        return weight / (self._u @ matrix @ self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divides a weight by its greatest singular value, of which each read in training improves the estimate."""
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor) or n_power_iterations < 1:
        raise ValueError(f'spectral_norm: needs a tensor "{name}", and at least one iteration')
    return register_parametrization(
        module, name, _SpectralNorm(weight, n_power_iterations, dim_of_outputs(module, dim), eps)
    )
