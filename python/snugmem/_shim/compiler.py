"""Compiles the shim against one PyTorch's headers."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from snugmem._messages import InstallError
from snugmem._shim.torch_build import TorchBuild

SOURCES = Path(__file__).parent
READY_BUILT = SOURCES / "built"
FLAGS = (
    *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-s"),
    *("-fno-plt", "-fvisibility-inlines-hidden"),
)

_RUNTIME_HEADER = "cuda_runtime_api.h"
# The runtime's headers need this one, which comes in a package of its own.
_COMPILER_HEADER = "crt/host_defines.h"


def command(build: TorchBuild) -> list[str]:
    """The command that compiles the shim, less its output. It fails if a tool is missing."""
    return [
        *_compiler(build),
        *FLAGS,
        f"-I{SOURCES}",
        f"-isystem{build.folder / 'include'}",
        # Unlike -isystem, -I leaves a folder such as /usr/include in its place.
        *(f"-I{folder}" for folder in _cuda_headers(build)),
        *map(str, sorted(SOURCES.glob("*.cpp"))),
        f"-L{build.folder / 'lib'}",
        "-lc10",
        "-lc10_cuda",
    ]


def run(build: TorchBuild, command: list[str], output: Path, log: Path) -> None:
    """Runs the `command`. If it fails, all that it printed goes to `log`."""
    try:
        result = subprocess.run(
            [*command, "-o", str(output)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise InstallError(f"the compiler does not start ({error}): set CXX to another") from None
    if result.returncode == 0 and output.exists():
        return
    log.write_text(f"{shlex.join(command)}\n{result.stdout}", errors="replace")
    errors = (line.strip() for line in result.stdout.splitlines() if "error" in line)
    first = next(errors, f"exit status {result.returncode}")
    raise InstallError(
        f"the shim does not compile for PyTorch {build.version} ({first}; the rest is in {log}): "
        f"check that {command[0]} knows C++20, upgrade snugmem, or {_other_way()}"
    )


def _other_way() -> str:
    releases = sorted(shim.stem.removeprefix("torch-") for shim in READY_BUILT.glob("*.so"))
    if releases:
        return f"use a PyTorch whose shim is ready-built ({', '.join(releases)})"
    return "use snugmem's release wheel with PyTorch 2.11, whose shim is ready-built"


def _compiler(build: TorchBuild) -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    try:
        candidates = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    except ValueError:
        candidates = []
    for candidate in candidates:
        if shutil.which(candidate[0]):
            return candidate
    problem = f"CXX is {chosen!r}, which is not a program" if chosen else "there is none on PATH"
    raise InstallError(
        f"the shim for PyTorch {build.version} needs a C++ compiler once, and {problem}: "
        f"install g++, set CXX, or {_other_way()}"
    )


def _cuda_headers(build: TorchBuild) -> list[Path]:
    """The folders with CUDA's headers, if possible of the CUDA that PyTorch was built for."""
    major = str(build.cuda).partition(".")[0]
    sites = [build.folder.parent, *map(Path, sys.path)]
    in_wheels = [f"nvidia/cu{major}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc"]
    roots = [site / name for name in [*in_wheels, "triton/backends/nvidia"] for site in sites]
    roots += [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    roots += [*Path(sys.prefix).glob("targets/*"), Path("/usr/local/cuda"), Path("/usr")]
    folders = sorted((root / "include" for root in roots), key=lambda f: _major(f) != major)

    needed = []
    for header in (_RUNTIME_HEADER, _COMPILER_HEADER):
        folder = next((f for f in folders if os.path.isfile(f / header)), None)
        if folder is None:
            packages = "nvidia-cuda-runtime nvidia-cuda-crt"
            if major in ("11", "12"):
                packages = f"nvidia-cuda-runtime-cu{major} nvidia-cuda-nvcc-cu{major}"
            raise InstallError(
                f"the shim for PyTorch {build.version} needs CUDA's header {header} once: "
                f"run `pip install {packages}`, set CUDA_HOME, or {_other_way()}"
            )
        needed.append(folder)
    return list(dict.fromkeys(needed))


def _major(folder: Path) -> str | None:
    """The major version of the CUDA runtime whose headers are in `folder`."""
    try:
        text = (folder / _RUNTIME_HEADER).read_text(errors="replace")
    except OSError:
        return None
    version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)\d{3}\b", text)
    return version[1] if version else None
