"""PyTorch's other names and spellings for the engine's ops."""

from collections.abc import Sequence
from typing import Any

from . import _core
from ._core import DType, Error, Size, Tensor
from ._core import ops as _ops
from ._core.functional import cosine_similarity
from ._results import MinAndMax

# fmt: off
__all__ = [
    "absolute", "aminmax", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argwhere",
    "atleast_1d", "atleast_2d", "atleast_3d", "block_diag", "broadcast_shapes", "broadcast_tensors", "cartesian_prod",
    "clip", "concat", "concatenate", "cosine_similarity", "detach", "diagflat", "diagonal_scatter", "dist", "divide",
    "dsplit", "fix", "fliplr", "flipud", "ger", "greater", "greater_equal", "hsplit", "is_complex", "is_floating_point",
    "is_tensor", "less", "less_equal", "meshgrid", "moveaxis", "msort", "multiply", "negative", "not_equal", "numel",
    "ravel", "row_stack", "rsub", "select_scatter", "sgn", "slice_scatter", "std_mean", "subtract", "swapaxes",
    "swapdims", "trace", "true_divide", "unique", "unique_consecutive", "var_mean", "vsplit",
]
# fmt: on

absolute, negative, sgn, fix, clip = _ops.abs, _ops.neg, _ops.sign, _ops.trunc, _ops.clamp
subtract, multiply, divide, true_divide = _ops.sub, _ops.mul, _ops.div, _ops.div
greater, greater_equal, less, less_equal, not_equal = _ops.gt, _ops.ge, _ops.lt, _ops.le, _ops.ne
arcsin, arccos, arctan, arctan2 = _ops.asin, _ops.acos, _ops.atan, _ops.atan2
arcsinh, arccosh, arctanh = _ops.asinh, _ops.acosh, _ops.atanh
swapaxes, swapdims, moveaxis, ger = _ops.transpose, _ops.transpose, _ops.movedim, _ops.outer
concat, concatenate, row_stack = _ops.cat, _ops.cat, _ops.vstack

#: Each other name of a method, and that method's.
METHOD_ALIASES: dict[str, str] = {
    **{name: op.__name__ for name, op in dict(globals()).items() if hasattr(Tensor, getattr(op, "__name__", ""))},
    "ndimension": "dim",
    "nelement": "numel",
}


def _listed(tensors: tuple[Any, ...]) -> Sequence[Tensor]:
    """Tensors may be given one by one, or as one list."""
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


def is_floating_point(input: Tensor) -> bool:
    return input.dtype.is_floating_point


def is_complex(input: Tensor) -> bool:
    """Never."""
    return False


def numel(input: Tensor) -> int:
    return input.numel()


def detach(input: Tensor) -> Tensor:
    return input.detach()


def rsub(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    return _ops.sub(other, input, alpha=alpha)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return (input - other).norm(p)


def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise Error(f"trace: needs a matrix, got {list(input.shape)}")
    return input.diagonal().sum()


def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    return MinAndMax(input.amin(dim, keepdim), input.amax(dim, keepdim))


def _beside_mean(spread: Any, input: Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    given = dict(zip(("dim", "unbiased", "keepdim"), () if args[:1] and type(args[0]) is bool else args, strict=False))
    kept = {name: value for name, value in (given | options).items() if name not in ("unbiased", "correction")}
    return spread(input, *args, **options), input.mean(**kept)


def var_mean(input: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """`var` with these arguments, and the mean over the same dimensions."""
    return _beside_mean(_ops.var, input, args, options)


def std_mean(input: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """`std`, likewise."""
    return _beside_mean(_ops.std, input, args, options)


def _chosen(results: list[Tensor], inverse: bool, counts: bool) -> Any:
    wanted = tuple(result for result, is_wanted in zip(results, (True, inverse, counts), strict=True) if is_wanted)
    return wanted if len(wanted) > 1 else wanted[0]


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices of `dim`, always in rising order."""
    return _chosen(_ops._unique(input, dim), return_inverse, return_counts)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """One element, or slice of `dim`, for each run of equal ones."""
    return _chosen(_ops._unique_consecutive(input, dim), return_inverse, return_counts)


def argwhere(input: Tensor) -> Tensor:
    return input.nonzero()


def msort(input: Tensor) -> Tensor:
    return input.sort(0).values


def ravel(input: Tensor) -> Tensor:
    return input.contiguous().view(-1)


def fliplr(input: Tensor) -> Tensor:
    return input.flip(1)


def flipud(input: Tensor) -> Tensor:
    return input.flip(0)


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return input.reshape(-1).diag(offset)


def _split_evenly(input: Tensor, at: Any, dim: int) -> list[Tensor]:
    if isinstance(at, int) and at > 0 and input.size(dim) % at:
        raise Error(f"cannot cut dimension {dim} of {list(input.shape)} into {at} equal parts")
    parts: list[Tensor] = input.tensor_split(at, dim)
    return parts


def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    return _split_evenly(input, indices_or_sections, 1 if input.ndim > 1 else 0)


def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    return _split_evenly(input, indices_or_sections, 0)


def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> list[Tensor]:
    return _split_evenly(input, indices_or_sections, 2)


def _with_part(whole: Tensor, part: Tensor, src: Tensor) -> Tensor:
    if src.shape != part.shape:
        raise Error(f"cannot put a source of {list(src.shape)} in place of a part of {list(part.shape)}")
    part.copy_(src)
    return whole


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in place of what `select` shows."""
    return _with_part(copy := input.clone(), copy.select(dim, index), src)


def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy with `src` in place of `start:end:step` along `dim`."""
    stop = input.size(dim) if end is None else end
    return _with_part(copy := input.clone(), copy._slice(dim, start or 0, stop, step), src)


def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy with `src` in place of what `diagonal` shows."""
    return _with_part(copy := input.clone(), copy.diagonal(offset, dim1, dim2), src)


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = None) -> tuple[Tensor, ...]:
    if indexing not in (None, "ij", "xy"):
        raise Error(f'meshgrid: indexing is {indexing!r}, and must be "ij" or "xy"')
    return tuple(_ops._meshgrid(_listed(tensors), indexing == "xy"))


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(_ops._broadcast_tensors(tensors))


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    point = _core.zeros((), DType.bool)
    return Size(broadcast_tensors(point, *(point.expand((s,) if isinstance(s, int) else s) for s in shapes))[0].shape)


def block_diag(*tensors: Tensor) -> Tensor:
    return _ops._block_diag(tensors)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    return _ops._cartesian_prod(tensors)


def _on_each(function: Any, tensors: tuple[Any, ...]) -> Any:
    is_single = len(tensors) == 1 and isinstance(tensors[0], Tensor)
    return function(tensors[0]) if is_single else tuple(map(function, _listed(tensors)))


def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _on_each(_ops._atleast_1d, tensors)


def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _on_each(_ops._atleast_2d, tensors)


def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _on_each(_ops._atleast_3d, tensors)


#: The functions above that are methods too.
METHODS: Sequence[str] = """
    aminmax argwhere diagflat diagonal_scatter dist dsplit fliplr flipud hsplit is_complex msort ravel select_scatter
    slice_scatter trace unique unique_consecutive vsplit
""".split()  # noqa: SIM905
