"""Weight and spectral normalisation, under the names and with the state dicts that PyTorch first gave them."""

from typing import Any, TypeVar

from ..._core import Tensor
from ..._core import functional as F
from ..._creation import randn
from ..._modes import no_grad
from .._members import Parameter, uncompiled
from .._module import Module
from ._computed import computed_of, set_computed

M = TypeVar("M", bound=Module)


def length_of(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`. For None, and as in PyTorch for -1, it is that of all."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != dim % weight.ndim]
    return weight.norm(2, others, True) if others else weight.abs()


def with_length(length: Tensor, direction: Tensor, dim: int | None) -> Tensor:
    return direction * (length / length_of(direction, dim))


def dim_of_outputs(module: Module, dim: int | None) -> int:
    return int(getattr(module, "transposed", False) is True) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    dim %= weight.ndim
    return weight.permute(dim, *(axis for axis in range(weight.ndim) if axis != dim)).reshape(weight.size(dim), -1)


def first_vectors(matrix: Tensor, eps: float) -> list[Tensor]:
    return [F.normalize(randn(size, dtype=matrix.dtype, device=matrix.device), 2, 0, eps) for size in matrix.shape]


@no_grad()
def iterate(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Brings two vectors nearer to the first singular ones, in place."""
    for _ in range(count):
        left.copy_(F.normalize(matrix @ right, 2, 0, eps))
        right.copy_(F.normalize(left @ matrix, 2, 0, eps))


class _ReadOnly:
    def write(self, module: Module, name: str, value: Any) -> None:
        raise TypeError(f'"{name}" is computed from the parameters "{name}_..."; write to those')


class _WeightNorm(_ReadOnly):
    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def read(self, module: Module, name: str) -> Tensor:
        return with_length(getattr(module, f"{name}_g"), getattr(module, f"{name}_v"), self.dim)


class _SpectralNorm(_ReadOnly):
    def __init__(self, module: Module, name: str, count: int, eps: float, dim: int) -> None:
        self.name, self.count, self.eps, self.dim = name, count, eps, dim
        self.has_run = False
        self.hook = module.register_forward_pre_hook(self.before_call)

    def _parts(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{part}") for part in ("orig", "u", "v")]

    def before_call(self, module: Module, args: object) -> None:
        self.has_run = True
        weight, u, v = self._parts(module)
        iterate(as_matrix(weight, self.dim).t(), v, u, self.count if module.training else 0, self.eps)

    def read(self, module: Module, name: str) -> Tensor:
        """Until the first call it is the original, as in PyTorch, so that an initialiser reaches that."""
        weight, u, v = self._parts(module)
        return weight / (u @ as_matrix(weight, self.dim) @ v) if self.has_run else weight.data


def _taken(op: str, module: Module, name: str) -> Parameter:
    weight = vars(module).get(name)
    if not isinstance(weight, Parameter):
        raise ValueError(f'{op}: the module has no plain parameter "{name}"')
    delattr(module, name)
    return weight


def _restore(op: str, module: Module, name: str, kind: type, parts: tuple[str, ...]) -> Any:
    computed = computed_of(module).get(name)
    if not isinstance(computed, kind):
        raise ValueError(f'{op}: "{name}" is not normalised in that way')
    vars(computed)["has_run"] = True
    weight = getattr(module, name)
    set_computed(module, name, None)
    for part in parts:
        delattr(module, f"{name}_{part}")
    module.register_parameter(name, Parameter(weight.detach()))
    return computed


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Trains a weight's length, `weight_g`, apart from its direction, `weight_v`."""
    owner = uncompiled(module)
    weight = _taken("weight_norm", owner, name).detach()
    owner.register_parameter(f"{name}_g", Parameter(length_of(weight, dim)))
    owner.register_parameter(f"{name}_v", Parameter(weight))
    set_computed(owner, name, _WeightNorm(dim))
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    _restore("remove_weight_norm", uncompiled(module), name, _WeightNorm, ("g", "v"))
    return module


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divides `weight_orig` by its greatest singular value, of which each call in training improves the estimate."""
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm: n_power_iterations is {n_power_iterations}, and must be positive")
    owner, dim = uncompiled(module), dim_of_outputs(module, dim)
    weight = _taken("spectral_norm", owner, name)
    owner.register_parameter(f"{name}_orig", weight)
    for part, vector in zip("uv", first_vectors(as_matrix(weight, dim), eps), strict=True):
        owner.register_buffer(f"{name}_{part}", vector)
    set_computed(owner, name, _SpectralNorm(owner, name, n_power_iterations, eps, dim))
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    _restore("remove_spectral_norm", uncompiled(module), name, _SpectralNorm, ("orig", "u", "v")).hook.remove()
    return module
