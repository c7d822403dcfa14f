"""Runs warmfuse on a GPU as one of PyTorch's own ops would: on its current stream, in its memory, without a wait."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import warmfuse as wf
from warmfuse._core import torch_bridge as native

_T = TypeVar("_T")
_FAILED = "warmfuse: an index or another argument is out of range. Run with WARMFUSE_CUDA_SYNC=1 to see which"


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """What keeps warmfuse from holding a tensor on `device`, if anything does."""
    if device.type not in ("cpu", "cuda"):
        return f"a tensor on {device.type}"
    try:
        with wf.default_device(str(device)):
            return None
    except wf.Error as error:
        return f"a tensor on {device.type} ({error})"


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._own = wf.Device(str(device))
        # This copy waits, so that every stream finds the zeros.
        self._error_word = torch.zeros(native.ERROR_WORD_BYTES // 8, dtype=torch.int64, device="cpu").to(device)

    def run(self, body: Callable[[], _T]) -> _T:
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        word = self._error_word.data_ptr()
        result: _T = native.call_on_gpu(self._own, stream, word, self._allocate, body, self._assert_no_failure)
        return result

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _assert_no_failure(self) -> None:
        # Nothing tells warmfuse when PyTorch reads a result or updates a weight, so only a failed stream stops those.
        torch._assert_async(self._error_word[0] == 0, _FAILED)

    def tensor_of(self, result: wf.Tensor, order: list[int] | None, dtype: torch.dtype) -> torch.Tensor:
        """Within `run`. It has PyTorch's own storage, as `record_stream` would ignore one from DLPack."""
        block, strides = native.hand_back(result, order)
        empty = torch.empty(0, dtype=dtype, device=self._device)
        storage: Any = block.untyped_storage()
        return empty.set_(storage, 0, result.shape, strides)

    def draw_seed(self) -> int:
        """Advances PyTorch's generator for this GPU, whose state is on the host."""
        generator = torch.cuda.default_generators[self._device.index]
        offset = generator.get_offset()
        generator.set_offset(offset + 4)  # It must be a multiple of that.
        return hash((generator.initial_seed(), offset)) % 2**63


gpu_at = functools.cache(Gpu)
