"""Trees: tuples, named tuples, lists and dicts of trees. Anything else is a leaf."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ._core import Tensor

Tree = Any


def map_leaves(change: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        mapping = copy.copy(tree)
        for key, item in tree.items():
            mapping[key] = map_leaves(change, item)
        return mapping
    if isinstance(tree, (tuple, list)):
        return getattr(type(tree), "_make", type(tree))([map_leaves(change, item) for item in tree])
    return change(tree)


def leaves_of(tree: Tree) -> list[Any]:
    if isinstance(tree, (dict, tuple, list)):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_of(item)]
    return [tree]


def tensors_of(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Tree, replacements: Iterable[Any]) -> Tree:
    """A copy of `tree` with the next of `replacements` in the place of each tensor."""
    rest = iter(replacements)
    return map_leaves(lambda leaf: next(rest) if isinstance(leaf, Tensor) else leaf, tree)


def matching_leaves(fault: str, given: Tree, tree: Tree, *, spread: bool = False) -> list[Any]:
    """What `given` has for each leaf of `tree`. With `spread`, one of its leaves stands for all below that place."""
    if not isinstance(given, (dict, tuple, list)):
        if spread or not isinstance(tree, (dict, tuple, list)):
            return [given] * len(leaves_of(tree))
    elif isinstance(given, dict):
        if isinstance(tree, dict) and given.keys() == tree.keys():
            return [leaf for key in tree for leaf in matching_leaves(fault, given[key], tree[key], spread=spread)]
    elif isinstance(tree, (tuple, list)) and len(given) == len(tree):
        return [leaf for pair in zip(given, tree, strict=True) for leaf in matching_leaves(fault, *pair, spread=spread)]
    raise ValueError(f"{fault}: {_outline(given)} does not match {_outline(tree)}")


def _outline(tree: Tree) -> str:
    return repr(map_leaves(lambda leaf: ... if isinstance(leaf, Tensor) else leaf, tree)).replace("Ellipsis", "tensor")
