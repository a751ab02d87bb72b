"""Finds the shim for a PyTorch: in the wheel, in the cache, or by compiling it into the cache."""

import contextlib
import fcntl
import hashlib
import os
import platform
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from snugmem._messages import InstallError, say
from snugmem._shim import compiler
from snugmem._shim.torch_build import TorchBuild


def ready_built(build: TorchBuild) -> Path:
    """Where the release wheel has this PyTorch's shim, if it has one.

    The version must match whole, since any release may change the allocator's virtual table.
    """
    return compiler.READY_BUILT / f"torch-{build.release}.so"


def find_or_compile(build: TorchBuild) -> Path:
    """The path of a shim for `build`."""
    if ready_built(build).exists():
        return ready_built(build)
    name = f"torch-{build.release}-{_fingerprint(build)}.so"
    refusals = []
    for get_folder in (_users_folder, _temporary_folder):
        try:
            shim = get_folder() / name
            if not shim.exists():
                _compile_once(build, shim)
            return shim
        except OSError as error:
            refusals.append(str(error))
    raise InstallError(
        f"the shim for PyTorch cannot be stored ({'; '.join(refusals)}): "
        "set XDG_CACHE_HOME to a folder that you can write to"
    )


def _fingerprint(build: TorchBuild) -> str:
    """A hash of what goes into a shim. Unlike machines may share a home folder."""
    versions = (build.version, build.commit, build.cuda, platform.machine(), platform.libc_ver())
    sources = [
        (path.name, path.read_bytes())
        for path in sorted(compiler.SOURCES.iterdir())
        if path.suffix in (".cpp", ".hpp")
    ]
    return hashlib.sha256(repr((versions, compiler.FLAGS, sources)).encode()).hexdigest()[:16]


def _users_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/.cache")
    if not os.path.isabs(cache):
        raise FileNotFoundError("there is no home folder")
    return Path(cache, "snugmem", "shims")


def _temporary_folder() -> Path:
    """For a home that is read-only. Code is loaded from here, so it must be this user's alone."""
    folder = Path(tempfile.gettempdir(), f"snugmem-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}")
    return folder


def _compile_once(build: TorchBuild, shim: Path) -> None:
    """The lock saves ranks from all compiling. The rename keeps them from loading half a file."""
    shim.parent.mkdir(parents=True, exist_ok=True)
    with _locked(shim.with_suffix(".lock")):
        if shim.exists():
            return
        command = compiler.command(build)
        with tempfile.TemporaryDirectory(dir=shim.parent) as scratch:
            output = Path(scratch, shim.name)
            compiler.run(build, command, output, log=shim.with_suffix(".log"))
            output.replace(shim)
        say(f"compiled the shim for PyTorch {build.version}, and cached it in {shim.parent}")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds a lock that ends with its process, on a file system that has locks."""
    with path.open("a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
