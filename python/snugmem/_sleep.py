"""Tags, and the calls that move the memory behind live tensors. Each acts on every GPU in use."""

import contextlib
from collections.abc import Iterable, Iterator

from snugmem import _install, _native


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Tags the tensors, graphs and `MemPool`s that this thread makes within the block.

    A tag sleeps as one, and is named when memory runs out. All else has the tag `"default"`.
    """
    _install.require("tag")
    outer = _native.enter_tag(_name(name))
    try:
        yield
    finally:
        outer.restore()


def sleep(tags: str | Iterable[str] | None = None, *, discard: str | Iterable[str] = ()) -> None:
    """Waits for the GPU, and gives its memory back. Tensors and graphs keep their addresses.

    Until `wake`, using a sleeping tensor ends the job with a CUDA error. Deleting one is fine.

    Args:
        tags: The tags to put to sleep. By default, all.
        discard: Tags that sleep too, but whose contents are not saved in host memory.

    Raises:
        MemoryError: The host has too little memory.
        ValueError: There is no such tag.
        RuntimeError: A graph is being captured, or a tensor is shared with another process.
            If instead the driver has failed, call `wake` before using any tensor.
    """
    _install.require("sleep")
    _native.sleep(None if tags is None else _names(tags), _names(discard))


def wake(tags: str | Iterable[str] | None = None) -> None:
    """Puts memory behind `tags` again, or behind all, and brings back what was saved.

    Raises:
        MemoryError: The GPU has too little. The tags stay asleep, and the call can be made again.
        ValueError: There is no such tag.
    """
    _install.require("wake")
    _native.wake(None if tags is None else _names(tags))


def unspill() -> int:
    """Moves spilled tensors back to the GPU as far as it has room, and returns the bytes moved.

    Call it between steps: no other thread may launch GPU work meanwhile. It costs nothing when
    nothing has spilled.
    """
    _install.require("unspill")
    return _native.unspill()


def trim_host() -> int:
    """Gives back the host memory that is kept for the next spill or sleep, and returns its size."""
    _install.require("trim_host")
    return _native.trim_host()


def _names(tags: str | Iterable[str]) -> list[str]:
    return [_name(name) for name in ([tags] if isinstance(tags, str) else tags)]


def _name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ValueError(f"invalid value {name!r} for a tag: expected a name")
    return name
