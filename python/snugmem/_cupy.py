"""Gives CuPy its memory from the pool that PyTorch uses."""

import atexit
import functools
import gc
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from snugmem import _native
from snugmem._messages import say_once
from snugmem._stats import stats

# The handles of the default stream are 0 and this.
_LEGACY_STREAM = 1

_LIMIT_IGNORED = "is ignored: it limits CuPy's own pool, and --limit limits snugmem's"


def attach(cupy: ModuleType) -> None:
    """Takes over the allocator of a CuPy that has been imported. Older arrays stay valid."""
    cuda = cupy.cuda
    pool = type("MemoryPool", (_Pool, cuda.MemoryPool), {})(cuda, cupy.get_default_memory_pool())
    vars(cupy)["_default_memory_pool"] = pool
    cuda.set_allocator(pool.malloc)
    _announce_captures(cuda)
    _native.declare_cache()
    # CUDA is unusable in a forked child, and may be gone when the last arrays are dropped.
    os.register_at_fork(after_in_child=_native.abandon_blocks)
    atexit.register(_native.abandon_blocks)
    if os.environ.get("CUPY_GPU_MEMORY_LIMIT"):
        say_once(f"CUPY_GPU_MEMORY_LIMIT {_LIMIT_IGNORED}")


class _Pool:
    """What `get_default_memory_pool()` gives. Each call is for the current device.

    Its figures include those of CuPy's own pool, which has the arrays from before `install()`.
    """

    def __init__(self, cuda: Any, own: Any) -> None:
        super().__init__()
        self._cuda = cuda
        self._own = own
        self._of_unknown_graphs: list[_native.Block] = []

    def malloc(self, size: int) -> Any:
        """A `MemoryPointer` for use on the current stream."""
        cuda = self._cuda
        if size == 0:
            return cuda.MemoryPointer(cuda.Memory(0), 0)
        device = cuda.runtime.getDevice()
        stream = cuda.get_current_stream(device)
        try:
            block = _native.Block(device, size, stream.ptr)
        except MemoryError:
            block = self._block_after_collecting(device, size, stream)
        if stream.ptr > _LEGACY_STREAM and stream.is_capturing():
            self._keep_for_graph(block, stream)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)

    def used_bytes(self) -> int:
        """The bytes of CuPy's arrays."""
        return int(self._own.used_bytes()) + _native.used_bytes(self._cuda.runtime.getDevice())

    def free_bytes(self) -> int:
        """The bytes that are held, and that neither CuPy nor PyTorch is using."""
        gpu = stats(self._cuda.runtime.getDevice())
        on_gpu = gpu.live_bytes - gpu.spilled_bytes - gpu.sleeping_bytes
        return int(self._own.free_bytes()) + max(gpu.held_bytes - max(on_gpu, 0), 0)

    def total_bytes(self) -> int:
        """The sum of those two."""
        return self.used_bytes() + self.free_bytes()

    def free_all_blocks(self, stream: Any = None) -> None:
        """Gives all idle memory back, whichever stream last had it."""
        self._own.free_all_blocks(stream)
        _native.empty_cache(self._cuda.runtime.getDevice())

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Only says that it does nothing."""
        if size or fraction:
            say_once(f"MemoryPool.set_limit {_LIMIT_IGNORED}")

    def _block_after_collecting(self, device: int, size: int, stream: Any) -> _native.Block:
        """Tries again without the arrays that only cycles keep."""
        gc.collect()
        try:
            return _native.Block(device, size, stream.ptr)
        except MemoryError as error:
            raise self._cuda.memory.OutOfMemoryError(size, stats(device).held_bytes) from error

    def _keep_for_graph(self, block: _native.Block, stream: Any) -> None:
        """Keeps a block after its array is gone, since every launch of the graph uses it.

        CuPy hands a list from the stream that began the capture to the graph, which drops it with
        itself. Without that list, the block stays for good.
        """
        block.record_use_anywhere()
        graphs_own = getattr(stream, "_graph_host_funcargs", None)
        (self._of_unknown_graphs if graphs_own is None else graphs_own).append(block)


def _announce_captures(cuda: Any) -> None:
    """Tells the runtime of each capture before it begins. The driver has no way to ask."""
    captures: dict[int, _native.Capture] = {}
    ends: dict[int, object] = {}

    def forget(handle: int) -> None:
        captures.pop(handle, None)
        ends.pop(handle, None)

    def announcing(begin: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(begin)
        def wrapper(stream: Any, *args: Any, **kwargs: Any) -> Any:
            device = getattr(stream, "device_id", -1)
            capture = _native.Capture(cuda.runtime.getDevice() if device < 0 else device)
            try:
                result = begin(stream, *args, **kwargs)
            except BaseException:
                # The traceback would keep it.
                del capture
                raise
            captures[getattr(stream, "ptr", stream)] = capture
            if type(stream) is cuda.Stream and getattr(stream, "_foreign_stream_ref", None) is None:
                # CuPy destroys it with this object, and its capture along with it.
                handle = stream.ptr
                ends[handle] = weakref.ref(stream, lambda _: forget(handle))
            return result

        return wrapper

    def ending(end: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(end)
        def wrapper(stream: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return end(stream, *args, **kwargs)
            finally:
                forget(getattr(stream, "ptr", stream))

        return wrapper

    for kind in (cuda.Stream, cuda.ExternalStream):
        kind.begin_capture = announcing(kind.begin_capture)
        kind.end_capture = ending(kind.end_capture)
    cuda.runtime.streamBeginCapture = announcing(cuda.runtime.streamBeginCapture)
    cuda.runtime.streamEndCapture = ending(cuda.runtime.streamEndCapture)
