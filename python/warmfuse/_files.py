"""Safetensors files and checkpoints. Each is written atomically, and the C++ API reads and writes the same."""

import os
from collections.abc import Mapping

from . import _core
from ._core import Tensor
from .amp import GradScaler
from .nn import Module
from .optim import Optimizer

__all__ = ["load_checkpoint", "load_safetensors", "save_checkpoint", "save_safetensors"]

Path = str | os.PathLike[str]


def save_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    _core.save_safetensors(path, dict(tensors), dict(metadata or {}))


def load_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the metadata."""
    return _core.load_safetensors(path)


def _native(scaler: GradScaler | None) -> _core.GradScaler:
    return (scaler or GradScaler(enabled=False))._scaler


def save_checkpoint(
    path: Path,
    model: Module,
    optimizer: Optimizer,
    metadata: Mapping[str, str] | None = None,
    scaler: GradScaler | None = None,
) -> None:
    """Saves the model, the optimizer, any scaler, the random generator and your own strings, such as the step."""
    optimizer._store_keys()
    _core.save_checkpoint(path, _core.Members(model._state()), optimizer._rule, dict(metadata or {}), _native(scaler))


def load_checkpoint(
    path: Path, model: Module, optimizer: Optimizer | None = None, scaler: GradScaler | None = None
) -> dict[str, str]:
    """Restores all that `save_checkpoint` saved, or on an error nothing, and returns the metadata.

    Without an optimizer it restores the model alone, and leaves the random generator as it is.
    """
    if optimizer is None:
        if scaler is not None:
            raise TypeError("load_checkpoint: a scaler is restored together with its optimizer")
        return _core.load_checkpoint(path, _core.Members(model._state()))
    metadata = _core.load_checkpoint(path, _core.Members(model._state()), optimizer._rule, _native(scaler))
    optimizer._fetch_keys()
    return metadata
