"""The part of CuPy 14 that an allocator meets. Tests set `device` and `stream` directly."""

import itertools
import sys
from collections import namedtuple
from types import SimpleNamespace

cuda = memory = sys.modules[__name__]
runtime = SimpleNamespace(getDevice=lambda: device, deviceSynchronize=lambda: waits.append(device))

MemoryPointer = namedtuple("MemoryPointer", "mem offset")
Memory = namedtuple("Memory", "size")
UnownedMemory = namedtuple("UnownedMemory", "ptr size owner device_id")


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total):
        super().__init__(f"{size} bytes, after {total}")


class Stream:
    _handles = itertools.count(0x10000)

    def __init__(self, ptr=None):
        self.ptr = next(self._handles) if ptr is None else ptr
        self._foreign_stream_ref = None
        self._graph_host_funcargs = None

    @classmethod
    def from_external(cls, owner):
        wrapper = cls(owner.ptr)
        wrapper._foreign_stream_ref = owner
        return wrapper

    def begin_capture(self):
        self._graph_host_funcargs = []

    def end_capture(self):
        graph, self._graph_host_funcargs = self._graph_host_funcargs, None
        return graph

    def is_capturing(self):
        return self._graph_host_funcargs is not None


device = 0
stream = Stream(0)
alloc = None
waits = []


def get_current_stream(device_id=-1):
    return stream


def set_allocator(allocator):
    global alloc
    alloc = allocator
