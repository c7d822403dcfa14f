"""Functions that are compiled once however often they run."""

from collections.abc import Callable, Sequence
from typing import Any

from . import _core
from ._core import Tensor
from ._trees import Tree, leaves_of, matching_leaves, tensors_of, with_tensors
from .func import _named_after, _Results


def _check_leaves(what: str, tree: Tree) -> None:
    for leaf in leaves_of(tree):
        if leaf is not None and not isinstance(leaf, Tensor):
            raise TypeError(
                f"scan: {what} must be tensors or None, or tuples, lists and dicts of them, not {type(leaf).__name__}"
            )


def scan(
    body: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    xs: Tree = None,
    *,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Tree, Tree]:
    """Runs `carry, y = body(carry, x)` for each `x` along the first dimension of the tensors in `xs`.

    Returns the last carry, and the `y`s stacked along a first dimension. With `reverse` it starts at the end, and each
    `y` is stacked where its `x` was. Without tensors in `xs`, `length` gives the number of steps.

    The body is called once, to record it, so the time to compile does not grow with the number of steps.
    """
    _check_leaves("the carry", carry)
    _check_leaves("xs", xs)
    result = None

    def flat(tensors: Sequence[Tensor]) -> _Results:
        nonlocal result
        step = body(*with_tensors((carry, xs), tensors))
        if not isinstance(step, (tuple, list)) or len(step) != 2:
            raise TypeError("scan: the body must return a pair (carry, y); y may be None")
        following, result = step
        _check_leaves("the results of the body", step)
        leaves = matching_leaves("scan: the carry that the body returns", following, carry)
        if [leaf is None for leaf in leaves] != [leaf is None for leaf in leaves_of(carry)]:
            raise TypeError("scan: the carry that the body returns must have None where the first has, and only there")
        return tensors_of(leaves), tensors_of(result), []

    last, stacks = _core.func.scan(flat, tensors_of(carry), tensors_of(xs), reverse, length)
    return with_tensors(carry, last), with_tensors(result, stacks)


def subprogram(func: Callable[..., Any]) -> Callable[..., Any]:
    """`func`, compiled as a program of its own.

    Within a compiled function, the calls that record the same ops are differentiated, fused and planned once, whichever
    parameters they use. It suits the layers of a deep model.
    """

    @_named_after("subprogram", func)
    def called(*args: Any, **kwargs: Any) -> Any:
        returned = None

        def flat(tensors: Sequence[Tensor]) -> _Results:
            nonlocal returned
            positional, named = with_tensors((args, kwargs), tensors)
            returned = func(*positional, **named)
            return [], tensors_of(returned), []

        results = _core.func.call_subprogram(flat, tensors_of((args, kwargs)))
        return with_tensors(returned, results)

    return called
