"""Activation checkpoints under PyTorch's name. `warmfuse.utils.data` is PyTorch's own, and needs it installed."""

import importlib
from typing import Any

from . import checkpoint as checkpoint


def __getattr__(name: str) -> Any:
    if name != "data":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.data")
