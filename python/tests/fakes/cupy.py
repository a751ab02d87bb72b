"""The part of CuPy 14 that an allocator meets. Tests set `device` and `stream` directly."""

import ctypes
import sys
from collections import namedtuple
from types import SimpleNamespace

cuda = memory = sys.modules[__name__]

MemoryPointer = namedtuple("MemoryPointer", "mem offset")
Memory = namedtuple("Memory", "size")
UnownedMemory = namedtuple("UnownedMemory", "ptr size owner device_id")


def call(name, *args):
    """The status of one of the fake driver's functions, called on the current device."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
    driver.cuCtxPushCurrent_v2(ctypes.c_size_t(device + 1))
    args = [ctypes.c_uint64(arg) if isinstance(arg, int) else arg for arg in args]
    status = getattr(driver, name)(*args)
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return status


def _must(name, *args):
    if status := call(name, *args):
        raise RuntimeError(f"{name} gave {status}")


runtime = SimpleNamespace(
    getDevice=lambda: device,
    streamBeginCapture=lambda handle: _must("cuStreamBeginCapture_v2", handle, 0),
    streamEndCapture=lambda handle: _must("cuStreamEndCapture", handle, 0),
)


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total):
        super().__init__(f"{size} bytes, after {total}")


class MemoryPool:
    def used_bytes(self):
        return 0

    def free_bytes(self):
        return 0

    def free_all_blocks(self, stream=None):
        pass


class _BaseStream:
    _foreign_stream_ref = _graph_host_funcargs = None

    def begin_capture(self):
        _must("cuStreamBeginCapture_v2", self.ptr, 0)
        self._graph_host_funcargs = []

    def end_capture(self):
        _must("cuStreamEndCapture", self.ptr, 0)
        graph, self._graph_host_funcargs = self._graph_host_funcargs, None
        return graph

    def is_capturing(self):
        return self._graph_host_funcargs is not None


class Stream(_BaseStream):
    """A non-blocking stream, which is destroyed with its object."""

    def __init__(self):
        handle = ctypes.c_uint64()
        _must("cuStreamCreate", ctypes.byref(handle), 1)
        self.ptr = handle.value

    def __del__(self):
        if not sys.is_finalizing():
            call("cuStreamDestroy_v2", self.ptr)


class ExternalStream(_BaseStream):
    def __init__(self, ptr):
        self.ptr = ptr


device = 0
stream = ExternalStream(0)
alloc = None
_default_memory_pool = MemoryPool()


def get_default_memory_pool():
    return _default_memory_pool


def get_current_stream(device_id=-1):
    return stream


def set_allocator(allocator):
    global alloc
    alloc = allocator
