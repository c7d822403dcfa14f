"""NVIDIA GPUs."""

import os
import sys

from . import _core
from ._core import Device

__all__ = ["device_count", "is_available", "manual_seed", "manual_seed_all", "synchronize"]

# NVIDIA's libraries may be in this interpreter's environment, from pip or conda.
_core.search_python_folders(
    os.fsencode(sys.prefix),
    [os.fsencode(folder) for folder in sys.path if isinstance(folder, str) and os.path.isabs(folder)],
)


def device_count() -> int:
    """0 if no GPU can be used, as when the driver or a library is missing. `warmfuse info` says why."""
    return _core.cuda_device_count()


def is_available() -> bool:
    return device_count() > 0


def manual_seed(seed: int) -> None:
    """One generator serves all devices. As in PyTorch, this does nothing without a GPU."""
    if is_available():
        _core.manual_seed(seed)


manual_seed_all = manual_seed


def synchronize(device: Device | str | None = None) -> None:
    """Waits for the work queued on a GPU, and raises if any of it failed."""
    default = _core.get_default_device()
    _core.synchronize(Device(device or (default if default.type == "cuda" else "cuda")))
