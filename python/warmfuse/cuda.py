"""NVIDIA GPUs."""

from . import _core
from ._core import Device

__all__ = ["device_count", "is_available", "synchronize"]


def device_count() -> int:
    """0 where there is no driver, or warmfuse was built without CUDA."""
    return _core.cuda_device_count()


def is_available() -> bool:
    return device_count() > 0


def synchronize(device: Device | str | None = None) -> None:
    """Waits for the work queued on a GPU, and raises if any of it failed."""
    default = _core.get_default_device()
    _core.synchronize(Device(device or (default if default.type == "cuda" else "cuda")))
