"""What warmfuse leaves out of PyTorch's ops. Asking for one of those names says so."""

from collections.abc import Callable
from typing import NoReturn

from ._core import Error

_NAMES = {
    "complex numbers": """angle cdouble cfloat chalf complex complex32 complex64 complex128 imag polar view_as_complex
        view_as_real""",
    "FFTs": "istft stft",
    "factorisations, nor what needs them": """cholesky cholesky_ex cholesky_inverse cholesky_solve cond det eig eigh
        eigvals eigvalsh geqrf inv inv_ex inverse logdet lstsq lu lu_factor lu_solve matrix_exp matrix_rank pca_lowrank
        pinv pinverse qr slogdet solve solve_ex solve_triangular svd svd_lowrank svdvals triangular_solve""",
    "sparse layouts": """coalesce smm sparse_coo sparse_coo_tensor sparse_csc sparse_csc_tensor sparse_csr
        sparse_csr_tensor sparse_mask spmm to_sparse to_sparse_coo to_sparse_csr""",
    "integers of these widths; int32 and int64 hold their values": "char int8 int16 short uint16 uint32 uint64",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


class UnsupportedName(Error, AttributeError):
    """As it is an AttributeError, code that tests for the name with `hasattr` goes its other way."""


def refusing(owner: str, kind: str | None = None) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a module. With `kind`, all its names are of that."""

    def refuse(name: str) -> NoReturn:
        if name.startswith("_") or not (kind or name in _KINDS):
            raise AttributeError(f"module {owner!r} has no attribute {name!r}")
        raise UnsupportedName(f"{owner}.{name}: warmfuse has no {kind or _KINDS[name]}")

    return refuse


class _Method:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: object, kind: type) -> NoReturn:
        refusing("Tensor")(self._name)


_METHODS = """angle cdouble cfloat char cholesky coalesce det imag inverse istft logdet pinverse qr short sparse_mask
    stft svd to_sparse to_sparse_coo to_sparse_csr"""
METHODS: dict[str, object] = {name: _Method(name) for name in _METHODS.split()}
