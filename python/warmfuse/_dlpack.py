"""Exchange with other libraries by DLPack."""

from typing import Any

from . import _core
from ._core import DType, Tensor

_CPU, _CUDA = 1, 2
_NO_ORDER, _DEFAULT_STREAM = -1, 1


def from_dlpack(ext_tensor: Any, *, copy: bool | None = None) -> Tensor:
    """A tensor in the memory of another library's array, or of a DLPack capsule.

    Each side sees what the other writes. With `copy=True` it has memory of its own. Elements that are not aligned to
    their size are copied too, unless `copy=False` makes that an error. On a GPU, later ops wait for the work that
    the other library has queued so far.
    """
    if type(ext_tensor).__name__ == "PyCapsule":
        return _core.from_capsule(ext_tensor, copy)
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(ext_tensor).__name__} has no __dlpack__")
    if type(ext_tensor).__module__ == "torch" and ext_tensor.is_neg():  # Its capsule would lose the sign.
        raise BufferError("from_dlpack: this tensor is negated lazily; call resolve_neg()")
    kind, index = ext_tensor.__dlpack_device__() if hasattr(ext_tensor, "__dlpack_device__") else (_CPU, 0)
    order = {"stream": _core.stream_of_gpu(index)} if kind == _CUDA else {}
    try:
        capsule = ext_tensor.__dlpack__(max_version=(1, 1), **order)
    except TypeError:
        capsule = ext_tensor.__dlpack__(**order)
    # A capsule without a version cannot say whether its array may be written, and JAX's may not.
    return _core.from_capsule(capsule, copy, not _core.is_versioned(capsule), ordered=bool(order))


def from_numpy(ndarray: Any) -> Tensor:
    """A tensor in the memory of a NumPy array."""
    tensor = from_dlpack(ndarray)
    arrays = [ndarray]
    while _is_plain_array(arrays[-1]) and arrays[-1].base is not None:
        arrays.append(arrays[-1].base)
    if _is_plain_array(arrays[-1]) and arrays[-1].flags.owndata:
        _core.watch_arrays(tensor, arrays)
    return tensor


def adopt(value: Any) -> Any:
    """Another library's array as a tensor on the default device. All else, and an array of strings, stays as it is."""
    if isinstance(value, Tensor) or not hasattr(type(value), "__dlpack__"):
        return value
    if getattr(value, "requires_grad", False):
        raise TypeError("a tensor of PyTorch's that requires a gradient would get none from warmfuse; use detach()")
    try:
        tensor = from_dlpack(value)
    except (TypeError, BufferError):
        return value
    default = _core.get_default_device()
    return tensor._to_device(default) if tensor.device.type == "cpu" != default.type else tensor


def _is_plain_array(value: object) -> bool:
    return (type(value).__module__, type(value).__name__) == ("numpy", "ndarray")


def _share(
    tensor: Tensor, op: str, copy: bool | None, device: _core.Device, stream: int = _NO_ORDER
) -> tuple[Any, bool]:
    if tensor.requires_grad and _core.is_grad_enabled():
        raise BufferError(f"{op}: the tensor requires a gradient; use detach(), or no_grad()")
    if tensor.device != device and not copy:
        raise BufferError(f"{op}: this needs memory on the CPU, and the tensor is on {tensor.device}; use cpu()")
    return tensor._share(copy, device, stream)


def to_capsule(
    self: Tensor,
    *,
    stream: object = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    device = self.device
    if dl_device is not None and tuple(dl_device) == (_CPU, 0) and device.type != "cpu":
        device, copy = _core.Device("cpu"), copy is not False
    if device.type == "cpu" and stream not in (None, _NO_ORDER):
        raise BufferError("__dlpack__: the CPU has no streams")
    stream = _DEFAULT_STREAM if stream is None else stream
    if not isinstance(stream, int) or not (stream == _NO_ORDER or 0 < stream < 2**63):
        raise BufferError(f"__dlpack__: {stream!r} is no stream; give a stream's address, 1 for the default one, or -1")
    array, is_copy = _share(self, "__dlpack__", copy, device, stream)
    capsule = array.__dlpack__(max_version=max_version, dl_device=dl_device)
    if is_copy:
        _core.mark_as_copied(capsule)
    return capsule


def device_of(self: Tensor) -> tuple[int, int]:
    index = self.device.index
    return (_CPU, 0) if index is None else (_CUDA, index)


def to_numpy(self: Tensor) -> Any:
    """A NumPy array in this tensor's memory."""
    return to_array(self)


def to_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
    import numpy

    if self.dtype is DType.bfloat16:
        raise TypeError("numpy: NumPy has no bfloat16; use float()")
    array = numpy.asarray(_share(self, "numpy", copy, _core.Device("cpu"))[0])
    if dtype is None or array.dtype == dtype:
        return array
    if copy is False:
        raise ValueError(f"numpy: converting {self.dtype} to {numpy.dtype(dtype)} needs a copy")
    return array.astype(dtype)
