"""The real shim against the real libc10 of each PyTorch that the release wheel was built for."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from snugmem._shim.compiler import READY_BUILT

DOWNLOADS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "snugmem", "torch")
RELEASES = sorted(shim.stem.removeprefix("torch-") for shim in READY_BUILT.glob("*.so"))

HERE = Path(__file__).parent
CHECKS = (HERE / "shim_checks.cpp").read_text()

# What `import torch` does that matters to the shim.
TORCH = """
import ctypes, pathlib, types
here = pathlib.Path(__file__).parent
ctypes.CDLL(next(here.parent.glob("nvidia/*/lib/libcudart.so*")), ctypes.RTLD_GLOBAL)
ctypes.CDLL(here / "lib/libc10_cuda.so")
cuda = types.SimpleNamespace(is_initialized=lambda: False)
"""

# Loading fails on any symbol that is unresolved.
JOB = """
import torch
print(*{line.split()[-1] for line in open("/proc/self/maps") if "/torch-2." in line})
"""


@pytest.fixture(params=RELEASES or [None])
def release(request, machine):
    if request.param is None or not (DOWNLOADS / request.param).exists():
        is_required = "shims" in os.environ.get("SNUGMEM_REQUIRE", "").split(",")
        (pytest.fail if is_required else pytest.skip)(
            "needs the wheel and the downloads of python/tools/build_wheel.py"
        )
    site = DOWNLOADS / request.param
    machine.write(machine.site / "torch/__init__.py", TORCH)
    shutil.copy(site / "torch/version.py", machine.site / "torch")
    for folder in ("torch/include", "torch/lib", "nvidia"):
        (machine.site / folder).symlink_to(site / folder)
    return request.param


def test_a_ready_built_shim_installs_with_no_compiler(machine, release):
    result = machine.job(JOB, CXX="", PATH="")
    assert result.stdout.strip().endswith(f"/built/torch-{release}.so")


def test_a_ready_built_shim_is_tied_to_no_cuda_version(release):
    command = ["readelf", "--dynamic", READY_BUILT / f"torch-{release}.so"]
    dynamic = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "libc10_cuda.so" in dynamic
    assert "libcudart" not in dynamic


def test_another_version_is_compiled_on_first_use(machine, release):
    version = machine.site / "torch/version.py"
    version.write_text(version.read_text().replace(release, f"{release}a0"))
    assert machine.job(JOB, CXX="").stdout.startswith(str(machine.home))


def test_the_shim_does_what_pytorch_asks(machine, release, fake_libraries):
    site, minor = DOWNLOADS / release, int(release.split(".")[1])
    common = ["c++", "-std=c++20", "-shared", "-fPIC", f"-L{fake_libraries}", "-l:libcuda.so.1"]
    common += [f"-isystem{site}/torch/include", f"-isystem{next(site.glob('nvidia/*/include'))}"]
    for source in (HERE / "fakes/cudart.cpp", HERE / "shim_checks.cpp"):
        library = machine.folder / f"{source.stem}.so"
        linked = [f"-L{site}/torch/lib", "-lc10", "-lc10_cuda"] * (source.stem != "cudart")
        command = [common[0], source, *common[1:], f"-DTORCH_MINOR={minor}", *linked, "-o", library]
        subprocess.run(command, check=True)
    names = re.findall(r"^CHECK_THAT\((\w+)\)", CHECKS, re.MULTILINE)
    newest_only = re.findall(r"CHECK_THAT\((\w+)\)", CHECKS.rpartition("#if")[2])
    for name in (name for name in names if minor >= 16 or name not in newest_only):
        job = f"import ctypes, torch; ctypes.CDLL('./shim_checks.so').check_{name}()"
        machine.job(job, "--limit", "800MiB", LD_PRELOAD=str(machine.folder / "cudart.so"))
