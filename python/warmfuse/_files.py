"""Safetensors files and checkpoints. Each is written atomically, and the C++ API reads and writes the same."""

import contextlib
import os
from collections.abc import Mapping

from . import _core, _group_keys
from ._core import Error, Tensor
from .amp import GradScaler
from .nn import Module
from .nn._members import state_of
from .nn._state_dict import IncompatibleKeys
from .optim import Optimizer
from .optim.lr_scheduler import LRScheduler

__all__ = [
    "load_checkpoint",
    "load_safetensors",
    "load_weights",
    "save_checkpoint",
    "save_safetensors",
    "wait_for_checkpoint",
]

Path = str | os.PathLike[str]

#: The metadata key of a scheduler's class. Each entry of its state follows it after a dot.
_SCHEDULER = "lr_scheduler"


def save_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    _core.save_safetensors(path, dict(tensors), dict(metadata or {}))


def load_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the metadata."""
    return _core.load_safetensors(path)


def load_weights(path: Path, model: Module, strict: bool = True) -> IncompatibleKeys:
    """Reads a safetensors file or an index straight into the model. Each rank reads only its own part.

    A tied weight needs only one of its names. If the file does not fit, nothing is changed.
    """
    return IncompatibleKeys(*_core.load_weights(path, _core.Members(state_of(model)), strict))


def _native(scaler: GradScaler | None) -> _core.GradScaler:
    return (scaler or GradScaler(enabled=False))._scaler


def _scheduler_entries(scheduler: LRScheduler) -> dict[str, str]:
    texts = _group_keys.encode(scheduler.state_dict(), "a scheduler")
    return {_SCHEDULER: type(scheduler).__name__} | {
        f"{_SCHEDULER}.{key}": text.decode() for key, text in texts.items()
    }


def _scheduler_state(path: Path, scheduler: LRScheduler) -> dict[str, object]:
    metadata, prefix, name = _core.checkpoint_metadata(path), f"{_SCHEDULER}.", type(scheduler).__name__
    texts = {key.removeprefix(prefix): text for key, text in metadata.items() if key.startswith(prefix)}
    if not texts or metadata.get(_SCHEDULER, name) != name:
        raise Error(f"load_checkpoint: {os.fspath(path)}: it has no state of a {name}")
    return {key: _group_keys.decode(text.encode()) for key, text in texts.items()}


def save_checkpoint(
    path: Path,
    model: Module,
    optimizer: Optimizer,
    metadata: Mapping[str, str] | None = None,
    scaler: GradScaler | None = None,
    scheduler: LRScheduler | None = None,
    *,
    background: bool = False,
) -> None:
    """Saves the model, the optimizer, any scaler or scheduler, the random generator and your own strings.

    If `path` is a folder or ends in a slash, each rank writes a shard in there. With `background`, this returns once it
    has taken a copy, which another thread writes; see `wait_for_checkpoint`.
    """
    own, entries = dict(metadata or {}), {} if scheduler is None else _scheduler_entries(scheduler)
    if taken := own.keys() & entries.keys():
        raise Error(f"save_checkpoint: the key '{taken.pop()}' is the scheduler's")
    optimizer._store()
    members = _core.Members(state_of(model))
    _core.save_checkpoint(path, members, optimizer._rule, own | entries, _native(scaler), background)


def wait_for_checkpoint() -> None:
    """Returns once the save in the background is on the disk, or raises its error. The next save or load does too."""
    _core.wait_for_checkpoint()


def load_checkpoint(
    path: Path,
    model: Module,
    optimizer: Optimizer | None = None,
    scaler: GradScaler | None = None,
    scheduler: LRScheduler | None = None,
) -> dict[str, str]:
    """Restores all that `save_checkpoint` saved, or on an error nothing, and returns the metadata.

    Without an optimizer it restores the model alone, and leaves the random generator as it is.
    """
    if optimizer is None:
        if scaler is not None or scheduler is not None:
            raise TypeError("load_checkpoint: a scaler or a scheduler is restored together with its optimizer")
        return _core.load_checkpoint(path, _core.Members(state_of(model)))
    with contextlib.nullcontext() if scheduler is None else scheduler._restoring(_scheduler_state(path, scheduler)):
        metadata = _core.load_checkpoint(path, _core.Members(state_of(model)), optimizer._rule, _native(scaler))
    optimizer._fetch()
    return {key: text for key, text in metadata.items() if scheduler is None or key.partition(".")[0] != _SCHEDULER}
