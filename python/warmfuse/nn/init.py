"""Each function overwrites a tensor in place, with gradients off, and returns it."""

from .._core.init import *
