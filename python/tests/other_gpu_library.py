"""Stands in for a library such as PyTorch on a GPU: float32 vectors, a stream of its own, and DLPack both ways."""

import ctypes
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p, py_object

_driver = ctypes.CDLL("libcuda.so.1")
Deleter = ctypes.CFUNCTYPE(None, c_void_p)
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, ctypes.c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_in_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_NAME = b"dltensor_versioned"


class Managed(ctypes.Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("code_and_bits", c_uint8 * 2),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def capsule_of(offer):
    return _new_capsule(ctypes.addressof(offer), _NAME, None)


def contents_of(capsule):
    return Managed.from_address(_in_capsule(capsule, _NAME))


def status(name, *args):
    return getattr(_driver, name)(*args)


def call(name, *args):
    assert status(name, *args) == 0, name


def make(name, *args):
    handle = c_void_p()
    call(name, byref(handle), *args)
    return handle


call("cuInit", 0)
call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 0))
STREAM = make("cuStreamCreate", 1)


class Vector:
    def __init__(self, address, length, capsule=None):
        self.address, self.length, self._capsule = address, length, capsule
        self.loans = 0
        self._offers = []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream != -1:
            event = make("cuEventCreate", 2)
            call("cuEventRecord", event, STREAM)
            call("cuStreamWaitEvent", c_void_p(stream), event, 0)

        def give_back(_):
            self.loans -= 1

        offer = Managed((1, 0), None, Deleter(give_back), 0, self.address, (2, 0), 1, (2, 32), 1)
        offer.shape, offer.strides = (c_int64 * 1)(self.length), (c_int64 * 1)(1)
        self._offers.append(offer)
        self.loans += 1
        return capsule_of(offer)

    def tolist(self):
        values = (ctypes.c_float * self.length)()
        call("cuMemcpyDtoHAsync_v2", values, c_void_p(self.address), c_size_t(4 * self.length), STREAM)
        call("cuStreamSynchronize", STREAM)
        return list(values)


def full(length, value):
    """Only queues the writes."""
    address = make("cuMemAlloc_v2", c_size_t(4 * length))
    bits = ctypes.c_uint32.from_buffer(ctypes.c_float(value))
    call("cuMemsetD32Async", address, bits, c_size_t(length), STREAM)
    return Vector(address.value, length)


def from_dlpack(tensor, **options):
    capsule = tensor.__dlpack__(stream=STREAM.value, max_version=(1, 0), **options)
    given = contents_of(capsule)
    assert tuple(given.device) == tensor.__dlpack_device__() == (2, 0)
    return Vector(given.data + given.byte_offset, given.shape[0], capsule)
