"""Optimizers. A step inside a compiled function fuses with the backward pass."""

from . import lr_scheduler as lr_scheduler
from ._rules import *
from .optimizer import Optimizer as Optimizer
from .optimizer import ParamGroup as ParamGroup
