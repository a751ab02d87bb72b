"""Builds the release wheel, with the shim ready-built for PyTorch 2.11 and the newest release.

    pip install maturin packaging wheel
    python python/tools/build_wheel.py

It needs Rust and a C++20 compiler, but no GPU and no CUDA toolkit. The first run downloads each
PyTorch, and keeps the headers and two libraries in ~/.cache/snugmem/torch.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

if TYPE_CHECKING:
    from snugmem._shim.torch_build import TorchBuild

ROOT = Path(__file__).resolve().parents[2]
DOWNLOADS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "snugmem", "torch")
OLDEST_SERIES = (2, 11)
NEEDED_OF_TORCH = re.compile(r"torch/(include/.*|lib/libc10(_cuda)?\.so|version\.py)")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="default: dist")
    parser.add_argument(
        "--torch",
        action="append",
        type=Version,
        metavar="VERSION",
        help="build the shim for this release only, and ask no index once it is downloaded; "
        "may be repeated",
    )
    parser.add_argument("--profile", default="release", help="Cargo's; default: release")
    args = parser.parse_args()

    releases = args.torch or discover_releases()
    with tempfile.TemporaryDirectory() as scratch:
        module("maturin", "build", "--locked", "--profile", args.profile, "--out", scratch)
        (wheel,) = Path(scratch).glob("*.whl")
        module("wheel", "unpack", wheel, "--dest", scratch)
        (unpacked,) = Path(scratch).glob("*/snugmem")
        add_shims(unpacked.parent, releases, log=args.out / "shim.log")
        module("wheel", "pack", unpacked.parent, "--dest-dir", args.out.resolve())


def module(name: str, *args: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", name, *args], cwd=ROOT).returncode:
        sys.exit(f"error: {name} failed")


def discover_releases() -> list[Version]:
    """Every release of the oldest series, and the newest release of all."""
    command = [sys.executable, "-m", "pip", "index", "versions", "torch"]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    available = re.search(r"^Available versions: (.*)", listing, re.MULTILINE)
    releases = [Version(Version(v).public) for v in available[1].split(", ")] if available else []
    oldest = [release for release in releases if release.release[:2] == OLDEST_SERIES]
    if not oldest:
        sys.exit("error: the package index lists no PyTorch 2.11: name releases with --torch")
    return sorted({*oldest, max(releases)})


def add_shims(unpacked: Path, releases: list[Version], log: Path) -> None:
    """Compiles with the wheel's own code and sources, just as a user's first use does."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(unpacked))
    from snugmem import InstallError
    from snugmem._shim import cache, compiler

    log.parent.mkdir(parents=True, exist_ok=True)
    compiler.READY_BUILT.mkdir()
    for release in releases:
        build = download(release)
        print(f"Compiling the shim for PyTorch {build.version}", flush=True)
        try:
            compiler.run(build, compiler.command(build), cache.ready_built(build), log)
        except InstallError as error:
            sys.exit(f"error: {error}")


def download(release: Version) -> "TorchBuild":
    """What the shim needs of one PyTorch and of its CUDA, laid out as in site-packages."""
    from snugmem._shim.torch_build import TorchBuild

    site = DOWNLOADS / str(release)
    if not site.exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
            partial = Path(scratch, "site")
            only = ("--quiet", "--no-deps", "--only-binary=:all:")
            module("pip", "download", *only, "--no-cache-dir", "-d", scratch, f"torch=={release}")
            (wheel,) = Path(scratch).glob("*.whl")
            with zipfile.ZipFile(wheel) as archive:
                needed = [name for name in archive.namelist() if NEEDED_OF_TORCH.fullmatch(name)]
                archive.extractall(partial, needed)
            cuda = TorchBuild.read(partial / "torch").cuda
            if cuda is None:
                sys.exit(f"error: the package index gave {wheel.name}, which is not a CUDA build")
            headers = [f"nvidia-cuda-{part}=={cuda}.*" for part in ("runtime", "crt")]
            module("pip", "install", *only, "--target", partial, *headers)
            partial.rename(site)
    return TorchBuild.read(site / "torch")


if __name__ == "__main__":
    main()
