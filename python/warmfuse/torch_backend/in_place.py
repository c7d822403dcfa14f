"""Lets a compiled function overwrite PyTorch's tensors where they lie."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

import warmfuse as wf
from warmfuse._core import torch_bridge as native
from warmfuse.torch_backend import bridge


class Targets:
    """A replay changes no argument, but it does change the tensors that its function reaches by itself.

    So `twins` stay the same from call to call, and each call points them at its own memory.
    """

    def __init__(self) -> None:
        self.twins: list[wf.Tensor] = []
        self._layouts: list[tuple[tuple[int, ...], int]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def at(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """They are on the CPU, and have the same shapes and dtypes in each call."""
        layouts = [(tensor.stride(), tensor.data_ptr() % tensor.itemsize) for tensor in tensors]
        borrowed = bridge.borrow(tensors)
        with self._lock:
            if layouts == self._layouts:
                for twin, moved in zip(self.twins, borrowed, strict=True):
                    native.relocate(twin, moved)
            else:
                self.twins, self._layouts = borrowed, layouts
            try:
                yield
            finally:
                for twin in self.twins:
                    native.vacate(twin)
        torch.autograd.graph.increment_version(tensors)
