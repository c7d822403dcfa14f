"""A pytest plugin that gives a PyTorch built for the CPU tensors on the simulated GPU, streams and an allocator.

PyTorch's own ops on them wait for the current stream, compute on the CPU, and queue the upload. The simulator runs a
stream's work only when something waits for it, so work on the wrong stream, or in a block that was given back too
soon, has wrong values.
"""

import collections
import contextlib
import ctypes
import functools
from ctypes import c_int64, c_size_t, c_void_p

import other_gpu_library as driver
import torch
from torch.utils._pytree import tree_map

aten = torch.ops.aten


class Stream:
    def __init__(self, handle=None):
        self.handle = driver.make("cuStreamCreate", 1) if handle is None else handle
        self.idle_blocks = collections.defaultdict(list)

    def synchronize(self):
        driver.call("cuStreamSynchronize", self.handle)
        if _failed_assertions:
            raise RuntimeError(f"CUDA error: device-side assert triggered: {_failed_assertions[0]}")

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        driver.call("cuStreamWaitEvent", self.handle, Event(other).handle, 0)


class Event:
    def __init__(self, stream):
        self.handle = driver.make("cuEventCreate", 2)
        driver.call("cuEventRecord", self.handle, stream.handle)

    def query(self):
        return driver.status("cuEventQuery", self.handle) == 0


class Generator:
    seed = offset = 0

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset


_streams = [Stream(c_void_p())]
_failed_assertions = []
#: By the address of their DLPack records.
_blocks = {}
_Block = collections.namedtuple("_Block", "offer size shelf")


@contextlib.contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


@driver.Deleter
def _recycle(record):
    block = _blocks.pop(record)
    block.shelf.append(block.offer.data)


def _empty_strided(size, stride, dtype=None, **_):
    like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    count = max(like.untyped_storage().nbytes(), 1)
    shelf = _streams[-1].idle_blocks[count]
    if count > 1 << 30:
        raise torch.OutOfMemoryError(f"cannot allocate {count} bytes")
    address = shelf.pop() if shelf else driver.make("cuMemAlloc_v2", c_size_t(count)).value
    driver.call("cuMemsetD8Async", c_void_p(address), 0xFF, c_size_t(count), _streams[-1].handle)  # NaNs.
    code = {torch.bool: 6, torch.uint8: 1, torch.bfloat16: 4}.get(like.dtype, 2 * like.dtype.is_floating_point)
    offer = driver.Managed((1, 0), None, _recycle, 0, address, (2, 0), len(size), (code, 8 * like.itemsize), 1)
    offer.shape, offer.strides = (c_int64 * len(size))(*size), (c_int64 * len(size))(*stride)
    _blocks[ctypes.addressof(offer)] = _Block(offer, count, shelf)
    return torch._C._from_dlpack(driver.capsule_of(offer))


def _empty(size, dtype=None, memory_format=None, **_):
    like = torch.empty(size, device="meta", memory_format=memory_format or torch.contiguous_format)
    return _empty_strided(size, like.stride(), dtype)


def _transfer(name, to, source):
    if count := to.nbytes():
        driver.call(name, c_void_p(to.data_ptr()), c_void_p(source.data_ptr()), c_size_t(count), _streams[-1].handle)


def _mirror(tensor):
    """The same view of a copy of its whole storage."""
    copy = torch.UntypedStorage(tensor.untyped_storage().nbytes())
    _transfer("cuMemcpyDtoHAsync_v2", copy, tensor.untyped_storage())
    _streams[-1].synchronize()
    return torch.empty(0, dtype=tensor.dtype).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())


def _through_the_cpu(op, *args, **kwargs):
    originals = {}

    def down(leaf):
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
            mirror = _mirror(leaf)
            originals[id(mirror)] = leaf, mirror
            return mirror
        return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

    def up(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensor, mirror = originals.get(id(leaf)) or (None, leaf.clone())
        tensor = _empty_strided(mirror.shape, mirror.stride(), mirror.dtype) if tensor is None else tensor
        _transfer("cuMemcpyHtoDAsync_v2", tensor.untyped_storage(), mirror.untyped_storage())
        return tensor

    return tree_map(up, op(*tree_map(down, args), **tree_map(down, kwargs)))


def _copy(target, source, non_blocking=False):
    if not target.is_cuda:
        return target.copy_(_mirror(source))
    _through_the_cpu(aten.copy_.default, target, source)
    if not source.is_cuda and not non_blocking:
        _streams[-1].synchronize()
    return target


def _assert_async(condition, message):
    if not _mirror(condition):
        _failed_assertions.append(message)


def _sleep(cycles):
    """Any queued work lasts until something waits for it."""
    _empty([1])


def _run_backward(outputs, seeds, keep_graph, create_graph, inputs, *_, accumulate_grad, **__):
    """PyTorch's own engine refuses a device that it was not built for."""
    waiting = collections.defaultdict(dict)

    def send(node, slot, grad):
        if node is not None and grad is not None:
            grad = grad.sum_to_size(node._input_metadata[slot].shape)
            waiting[node][slot] = grad + waiting[node][slot] if slot in waiting[node] else grad

    with torch.set_grad_enabled(create_graph):
        for output, seed in zip(outputs, seeds, strict=True):
            send(*torch.autograd.graph.get_gradient_edge(output)[:2], seed)
        while computed := [node for node in waiting if not hasattr(node, "variable")]:
            node = max(computed, key=lambda each: each._sequence_nr())
            slots = waiting.pop(node)
            found = getattr(node, "apply", node)(*map(slots.get, range(len(node._input_metadata))))
            found = found if isinstance(found, tuple) else (found,)
            for edge, grad in zip(node.next_functions, found[-len(node.next_functions) :], strict=True):
                send(*edge, grad)
        if not accumulate_grad:
            return tuple(waiting[torch.autograd.graph.get_gradient_edge(leaf).node].get(0) for leaf in inputs)
        for node, slots in waiting.items():
            node.variable.grad = slots[0] if node.variable.grad is None else node.variable.grad + slots[0]


def _install():
    # The device guard of the meta device does nothing, and serves as CUDA's.
    guards = (c_void_p * 21).in_dll(ctypes.CDLL(torch._C.__file__), "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[14]

    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    others.fallback(_through_the_cpu, "CUDA")
    own = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "copy_": _copy}
    for name, kernel in (own | {"_assert_async.msg": _assert_async}).items():
        kernels.impl(name, kernel, "CUDA")
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    views = (aten.as_strided.default, aten.view.default, aten._reshape_alias.default)
    for op in (*views, aten.set_.source_Storage_storage_offset):  # They touch no element.
        kernels.impl(op, functools.partial(op.redispatch, on_cpu), "CUDA")

    cuda, generator = torch.cuda, Generator()
    cuda._lazy_init = lambda: None
    cuda.Stream, cuda.stream, cuda.current_stream = Stream, _on_stream, lambda device=None: _streams[-1]
    cuda._sleep, cuda.synchronize = _sleep, lambda device=None: driver.call("cuCtxSynchronize")
    cuda.default_generators, cuda.manual_seed, cuda.manual_seed_all = (generator,), *[generator.manual_seed] * 2
    cuda.memory_allocated = lambda: sum(block.size for block in _blocks.values())
    cuda.amp.common.amp_definitely_not_available = lambda: False
    cuda.is_bf16_supported = lambda: True
    torch._C._cuda_getCurrentRawStream = lambda index: _streams[-1].handle.value or 0
    torch.autograd._engine_run_backward = _run_backward
    return kernels, others


_registrations = _install()
