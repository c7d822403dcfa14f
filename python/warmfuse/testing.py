"""Assertions on tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._core import DType
from ._creation import as_tensor, tensor

__all__ = ["assert_close"]

#: PyTorch's default rtol and atol. Other dtypes must be equal.
_TOLERANCES = {
    DType.float16: (1e-3, 1e-5),
    DType.bfloat16: (1.6e-2, 1e-5),
    DType.float32: (1.3e-6, 1e-5),
    DType.float64: (1e-7, 1e-7),
}


def _difference(actual: Any, expected: Any, tolerances: Any, equal_nan: bool, checked: list[str]) -> str | None:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            return f"The keys differ: {list(actual)} and {list(expected)}."
        actual, expected = list(actual.values()), [expected[key] for key in actual]
    if isinstance(actual, Sequence) and isinstance(expected, Sequence) and not isinstance(actual, str):
        if len(actual) != len(expected):
            return f"The lengths differ: {len(actual)} and {len(expected)}."
        found = (_difference(*pair, tolerances, equal_nan, checked) for pair in zip(actual, expected, strict=True))
        return next((f"{fault} That is item {i}." for i, fault in enumerate(found) if fault), None)
    if actual is None or expected is None:
        return None if actual is expected else "Only one is None."

    a, b = (tensor(x, dtype=DType.float64) if type(x) is float else as_tensor(x) for x in (actual, expected))
    for name in checked:
        if getattr(a, name) != getattr(b, name):
            return f"The {name}s differ: {getattr(a, name)} and {getattr(b, name)}."
    rtol, atol = tolerances or map(max, *(_TOLERANCES.get(x.dtype, (0.0, 0.0)) for x in (a, b)))
    a, b = a.detach(), b.detach().to(a.device)
    far = ~a.isclose(b, rtol, atol, equal_nan)
    if not far.any():
        return None
    worst = (a.double() - b.double()).abs()[far].max().item()
    return f"{far.sum().item()} of {a.numel()} elements are not close (rtol={rtol}, atol={atol}), by up to {worst}."


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raises an AssertionError unless two tensors, numbers, or lists or dicts of them are close."""
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")
    checked = ["shape", *["dtype"] * check_dtype, *["device"] * check_device]
    if fault := _difference(actual, expected, None if rtol is None else (rtol, atol), equal_nan, checked):
        raise AssertionError(msg(fault) if callable(msg) else msg or fault)
