"""Compiling the shim on first use."""

import shutil

import pytest


@pytest.fixture(autouse=True)
def _torch(machine):
    machine.add_torch()


def test_eight_ranks_compile_once(machine):
    args = ("-m", "snugmem", "run", "-c", "import torch")
    ranks = [machine.start(*args, FAKE_COMPILER_SECONDS="3") for _ in range(8)]
    assert [rank.communicate(timeout=300)[0] for rank in ranks] == ["shim installed\n"] * 8
    assert len(machine.compilations()) == 1


def test_eight_ranks_load_a_whole_shim_where_there_are_no_locks(machine):
    code = """
        import fcntl, snugmem
        def refuse(*args):
            raise OSError("no locks on this file system")
        fcntl.flock = refuse
        snugmem.install()
        import torch
    """
    machine.write("job.py", code)
    ranks = [machine.start("job.py", FAKE_COMPILER_SECONDS=f"{n / 4}") for n in range(8)]
    assert [rank.communicate(timeout=300)[0] for rank in ranks] == ["shim installed\n"] * 8


def test_a_cached_shim_needs_no_compiler_and_serves_one_version(machine):
    machine.job("import torch")
    assert machine.job("import torch", CXX="", PATH="").stdout == "shim installed\n"
    machine.add_torch(version="2.12.0.dev2+cu130")
    machine.job("import torch")
    assert len(machine.compilations()) == 2


def test_changed_sources_are_compiled_again(machine):
    package = machine.site / "snugmem"
    original = package.resolve()
    package.unlink()
    shutil.copytree(original, package)
    machine.job("import torch")
    machine.write(package / "_shim/more.hpp")
    machine.job("import torch")
    assert len(machine.compilations()) == 2


def test_a_home_that_cannot_be_written(machine):
    # Permissions do not stop root, but a file in place of a folder does.
    machine.write(machine.home / ".cache")
    for _ in range(2):
        assert machine.job("import torch").stdout == "shim installed\n"
    assert len(machine.compilations()) == 1

    (fallback,) = machine.tmp.iterdir()
    fallback.chmod(0o777)
    assert "set XDG_CACHE_HOME" in machine.job("import torch", status=1).stderr


def test_a_damaged_shim_is_named(machine):
    machine.job("import torch")
    (shim,) = machine.home.rglob("*.so")
    shim.write_text("damaged")
    assert f"delete {shim}" in machine.job("import torch", status=1).stderr


@pytest.mark.parametrize("place", ["triton/backends/nvidia", "toolkit"])
def test_cuda_headers_are_found_elsewhere(machine, place):
    headers = machine.site / place / "include"
    headers.parent.mkdir(parents=True)
    (machine.site / "nvidia/cu13/include").rename(headers)
    machine.job("import torch", CUDA_HOME=str(machine.site / "toolkit"))
    assert f"-I{headers} " in machine.compilations()[0]
