"""The ops that networks are made of."""

import copyreg as _copyreg
import typing as _typing

if _typing.TYPE_CHECKING:  # A type checker keeps the first meaning of a name, and Python the last.
    from ._compositions import *

from .._core.functional import *  # type: ignore[assignment]
from .._core.functional import relu as _any_op
from ._compositions import *
from ._loss_arguments import LOSSES as _LOSSES
from ._loss_arguments import with_deprecated_arguments as _with_deprecated_arguments
from ._missing import explained as _explained
from ._resampling import *

# Modules keep ops as attributes. These are then copied and pickled by name, as Python's own functions are.
_copyreg.pickle(type(_any_op), lambda op: op.__qualname__)

for _name, (_leading, _keywords) in _LOSSES.items():
    globals()[_name] = _with_deprecated_arguments(globals()[_name], _leading, _keywords.split())
    globals()[_name].__module__ = __name__

globals()["__getattr__"] = _explained(__name__)
