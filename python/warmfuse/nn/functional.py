"""The ops that networks are made of."""

import copyreg as _copyreg

from .._core.functional import *
from .._core.functional import relu as _any_op

# Modules keep ops as attributes. These are then copied and pickled by name, as Python's own functions are.
_copyreg.pickle(type(_any_op), lambda op: op.__qualname__)
