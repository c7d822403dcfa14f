"""`size_average` and `reduce`, which PyTorch has deprecated for `reduction`, and older models still pass."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

#: For each loss, how many arguments come before `size_average`, and the names of the others.
LOSSES = {
    "binary_cross_entropy": (3, "reduction"),
    "binary_cross_entropy_with_logits": (3, "reduction pos_weight"),
    "cosine_embedding_loss": (4, "reduction"),
    "cross_entropy": (3, "ignore_index reduction label_smoothing"),
    "hinge_embedding_loss": (3, "reduction"),
    "kl_div": (2, "reduction log_target"),
    "l1_loss": (2, "reduction"),
    "margin_ranking_loss": (4, "reduction"),
    "mse_loss": (2, "reduction"),
    "multi_margin_loss": (5, "reduction"),
    "multilabel_margin_loss": (2, "reduction"),
    "multilabel_soft_margin_loss": (3, "reduction"),
    "nll_loss": (3, "ignore_index reduction"),
    "poisson_nll_loss": (4, "eps reduction"),
    "smooth_l1_loss": (2, "reduction beta"),
    "soft_margin_loss": (2, "reduction"),
    "triplet_margin_loss": (7, "reduction"),
}


def reduction_for(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def with_deprecated_arguments(loss: Callable[..., Any], leading: int, keywords: Sequence[str]) -> Callable[..., Any]:
    """`loss` takes `leading` arguments, and then only `keywords`. The result takes them all in PyTorch's places."""
    place = keywords.index("reduction")
    later = ["size_average", *keywords[:place], "reduce", *keywords[place:]]

    @functools.wraps(loss)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > leading:
            named = dict(zip(later, args[leading:], strict=False))
            if len(args) > leading + len(later) or named.keys() & kwargs.keys():
                raise TypeError(f"{loss.__qualname__}: has too many arguments, or one of them twice")
            args, kwargs = args[:leading], kwargs | named
        if "size_average" in kwargs or "reduce" in kwargs:
            old = kwargs.pop("size_average", None), kwargs.pop("reduce", None)
            kwargs["reduction"] = reduction_for(*old, kwargs.get("reduction", "mean"))
        return loss(*args, **kwargs)

    return call


def takes_deprecated_arguments(loss: T) -> T:
    """The same for a module's constructor."""
    start = vars(loss)["__init__"]
    parameters = inspect.signature(start).parameters.values()
    keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    loss.__init__ = with_deprecated_arguments(start, len(parameters) - len(keywords), keywords)  # type: ignore[misc]
    return loss
