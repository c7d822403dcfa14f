"""Optimizers. A step inside a compiled function fuses with the backward pass."""

from ..nn._missing import explained as _explained
from . import lr_scheduler as lr_scheduler
from ._rules import *
from .optimizer import Optimizer as Optimizer
from .optimizer import ParamGroup as ParamGroup

globals()["__getattr__"] = _explained(__name__)
