"""Results of several parts."""

from typing import NamedTuple

from ._core import Tensor


class ValuesAndIndices(NamedTuple):
    """Chosen elements, and their positions along one dimension."""

    values: Tensor
    indices: Tensor


class MinAndMax(NamedTuple):
    """The least and the greatest elements."""

    min: Tensor
    max: Tensor
