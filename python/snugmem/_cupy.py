"""Gives CuPy its memory from the pool that PyTorch uses."""

import atexit
import functools
import gc
import os
from types import ModuleType
from typing import Any

from snugmem import _native
from snugmem._messages import say_once
from snugmem._stats import stats

# CUDA's handles for the default stream, and for each thread's own.
_NULL_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM = 0, 1, 2

# A stream is kept alive by its blocks, and by being one of this many that were used last.
_RECENT_STREAMS = 32

_ByDevice = dict[int, list[_native.Block]]


def attach(cupy: ModuleType) -> None:
    """Takes over the allocator of a CuPy that has been imported. Older arrays stay valid."""
    cupy.cuda.set_allocator(_Allocator(cupy.cuda).allocate)
    # CUDA is unusable in a forked child, and may be gone when the last arrays are dropped.
    os.register_at_fork(after_in_child=_native.abandon_blocks)
    atexit.register(_native.abandon_blocks)
    if os.environ.get("CUPY_GPU_MEMORY_LIMIT"):
        say_once("CUPY_GPU_MEMORY_LIMIT is ignored: it limits CuPy's own pool, which is not in use")


class _Allocator:
    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._keep = functools.lru_cache(_RECENT_STREAMS)(_native.KeptStream)
        self._of_unknown_graphs: list[_native.Block] = []
        self._of_dropped_graphs: _ByDevice = {}

    def allocate(self, size: int) -> Any:
        """A `MemoryPointer` on the current device, for use on the current stream."""
        cuda = self._cuda
        if size == 0:
            return cuda.MemoryPointer(cuda.Memory(0), 0)
        device = cuda.runtime.getDevice()
        stream = cuda.get_current_stream(device)
        try:
            block = self._block(device, size, stream)
        except MemoryError:
            block = self._block_after_collecting(device, size, stream)
        if _is_capturing(stream):
            self._keep_for_graph(device, block, stream)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)

    def _block(self, device: int, size: int, stream: Any) -> _native.Block:
        handle = stream.ptr
        if handle in (_NULL_STREAM, _LEGACY_STREAM):
            return _native.allocate(device, size, _NULL_STREAM, is_borrowed=False)
        # `Stream.from_external` gives a `Stream` too, but a reference to it keeps nothing alive.
        is_external = getattr(stream, "_foreign_stream_ref", None) is not None
        if (
            isinstance(stream, self._cuda.Stream)
            and not is_external
            and handle != _PER_THREAD_STREAM
        ):
            return self._keep(device, handle, stream).allocate(size)
        return _native.allocate(device, size, handle, is_borrowed=True)

    def _block_after_collecting(self, device: int, size: int, stream: Any) -> _native.Block:
        """Tries again without the arrays that only cycles keep, and what dropped graphs used."""
        gc.collect()
        if device in self._of_dropped_graphs and not _is_capturing(stream):
            # They are taken out first, so the wait covers them all.
            blocks = self._of_dropped_graphs.pop(device, None)
            self._cuda.runtime.deviceSynchronize()
            del blocks
        try:
            return self._block(device, size, stream)
        except MemoryError as error:
            raise self._cuda.memory.OutOfMemoryError(size, stats(device).held_bytes) from error

    def _keep_for_graph(self, device: int, block: _native.Block, stream: Any) -> None:
        """Keeps a block after its array is gone, since every launch of the graph uses it.

        CuPy hands a list from the stream that began the capture to the graph, which tells when
        the graph is dropped. Without that list, the block stays for good.
        """
        graphs_own = getattr(stream, "_graph_host_funcargs", None)
        if graphs_own is None:
            self._of_unknown_graphs.append(block)
        else:
            graphs_own.append(_Captured(device, block, self._of_dropped_graphs))


class _Captured:
    """A graph's hold on a block. A launch may outlast the graph, on any stream."""

    def __init__(self, device: int, block: _native.Block, dropped: _ByDevice) -> None:
        self._device = device
        self._block = block
        self._dropped = dropped

    def __del__(self) -> None:
        self._dropped.setdefault(self._device, []).append(self._block)


def _is_capturing(stream: Any) -> bool:
    return bool(stream.ptr > _LEGACY_STREAM and stream.is_capturing())
