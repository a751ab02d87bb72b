"""Installs the shim as PyTorch's CUDA allocator."""

import os
import re
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from snugmem import _imports, _native, _stand_in
from snugmem._messages import InstallError, say_once

if TYPE_CHECKING:
    from snugmem._shim.torch_build import TorchBuild

_BACKEND_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_CONF_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")

_INSTALL_EARLIER = (
    "call snugmem.install() before the first use of the GPU "
    "(in a notebook, restart the kernel first), or start the job with `python -m snugmem run`"
)
_CUDA_BUILD = "install a CUDA build (see https://pytorch.org/get-started), or run without snugmem"

_is_attached = False


def read(init_file: str) -> "TorchBuild":
    """The PyTorch with this `__init__.py`."""
    # Every child process imports this module, and few need these.
    from pathlib import Path

    from snugmem._shim.torch_build import TorchBuild

    return TorchBuild.read(Path(init_file).parent)


def prepare(init_file: str) -> str | None:
    """The shim for the PyTorch with this `__init__.py`, or None if it needs none."""
    chosen = "".join(os.environ.get(variable, "") for variable in _CONF_VARIABLES)
    if _stand_in.is_on() and "cudaMallocAsync" in chosen:
        # The stand-in serves that back end.
        return None
    torch = sys.modules.get("torch")
    if torch and not _is_attached and torch.cuda.is_initialized():
        raise InstallError(f"PyTorch has already started CUDA: {_INSTALL_EARLIER}")
    return _shim_if_any(init_file) if _stand_in.is_on() else _shim_or_refusal(read(init_file))


def choose_backend(torch: ModuleType) -> None:
    """Before its import, spares a PyTorch that can have the shim the back end that `run` chose."""
    if _stand_in.has_set(_BACKEND_VARIABLE) and _shim_if_any(str(torch.__file__)):
        del os.environ[_BACKEND_VARIABLE]


def _shim_or_refusal(build: "TorchBuild") -> str | None:
    from snugmem._shim import cache

    if build.hip:
        raise InstallError(
            f"PyTorch {build.version} is a ROCm build, and snugmem serves only NVIDIA GPUs: "
            f"{_CUDA_BUILD}"
        )
    if not build.cuda:
        problem = f"PyTorch {build.version} is a CPU-only build"
        if not _imports.locate("cupy"):
            raise InstallError(f"{problem}: {_CUDA_BUILD}")
        say_once(f"{problem}, so only CuPy is served; for PyTorch too, install a CUDA build")
        return None
    if build.predates_shim:
        raise InstallError(
            f"snugmem.install() needs PyTorch 2.11 or later, and this is {build.version}: "
            "start the job with `python -m snugmem run`, which serves any version"
        )
    return str(cache.find_or_compile(build))


def _shim_if_any(init_file: str) -> str | None:
    """Under the stand-in, a PyTorch that cannot have the shim is served all the same."""
    try:
        build = read(init_file)
        return _shim_or_refusal(build) if build.cuda and not build.predates_shim else None
    except InstallError as error:
        say_once(f"PyTorch is served through the driver's interface, because {error}")
        return None


def attach(torch: ModuleType) -> None:
    """Takes over the allocator of a PyTorch that has been imported."""
    global _is_attached
    if not _is_attached and (shim := prepare(str(torch.__file__))):
        _load(shim)
        _is_attached = True
        _native.declare_cache()
        _report_unneeded_settings()


def _load(shim: str) -> None:
    import ctypes

    try:
        _stand_in.publish_pool()
        install = ctypes.CDLL(shim).snugmem_torch_install
    except (OSError, AttributeError) as error:
        raise InstallError(
            f"the shim for PyTorch does not load ({error}): "
            f"delete {shim}, and snugmem will compile one for this machine"
        ) from None
    install.restype = ctypes.c_char_p
    if refusal := install():
        raise InstallError(f"{refusal.decode()}: {_INSTALL_EARLIER}")


def _report_unneeded_settings() -> None:
    for variable in _CONF_VARIABLES:
        # A list in brackets has colons and commas of its own.
        entries = re.sub(r"\[.*?\]|\s", "", os.environ.get(variable, "")).split(",")
        settings = dict(entry.partition(":")[::2] for entry in entries if entry)
        if unneeded := [key for key, value in settings.items() if not _is_honoured(key, value)]:
            say_once(f"not needed with snugmem, and ignored: {', '.join(unneeded)} in {variable}")


def _is_honoured(key: str, value: str) -> bool:
    """The shim reads the fraction, and a capture always reuses the blocks that it safely can.

    Pinned memory stays with PyTorch's host allocator.
    """
    if key == "graph_capture_record_stream_reuse":
        return value == "True"
    return key == "per_process_memory_fraction" or key.startswith("pinned_")
