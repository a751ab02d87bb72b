"""`run` with a program that is no Python script, and one pool under the stand-in."""

import os
import re
import sys

import pytest
from conftest import PRELUDE

DRIVER = """
import ctypes
driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
driver.cuCtxSetCurrent(ctypes.c_size_t(1))

def malloc(size):
    assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    return ctypes.c_uint64(address.value)
"""
BACKEND = "import os, torch; print(os.environ.get('PYTORCH_CUDA_ALLOC_CONF'))"


def add_program(machine, path, text):
    machine.write(path, text)
    (machine.folder / path).chmod(0o755)


def test_a_tool_on_the_path_and_a_shell_script_get_snugmem(machine):
    machine.add_cupy()
    tool = f"#!{machine.python}\nimport cupy, sys; print(sys.argv[1:], cupy.alloc is not None)"
    add_program(machine, "bin/accelerate", tool)
    add_program(machine, "job.sh", '#!/bin/sh\naccelerate "$@"; exit 3')
    (machine.folder / "accelerate").mkdir()
    path = f"{machine.folder / 'bin'}:{os.environ['PATH']}"
    for program, status in [("accelerate", 0), ("./job.sh", 3)]:
        result = machine.snugmem("run", program, "launch", "-h", PATH=path, status=status)
        assert result.stdout == "['launch', '-h'] True\n"
    assert "cannot run nothing" in machine.snugmem("run", "--", "nothing", status=127).stderr


def test_a_python_file_of_any_name_is_still_a_script(machine):
    machine.add_cupy()
    code = "import os; print('LD_PRELOAD' in os.environ)"
    for first in ("#!/no/such/python", "#!/usr/bin/env -S uv run --script", "#!/bin/sh", ""):
        add_program(machine, "tool", f"{first}\n{code}")
        for words in (["tool"], ["./tool"], ["--", "tool"]):
            assert machine.snugmem("run", *words).stdout == "False\n"


def test_after_dashes_a_program_comes_first(machine):
    machine.write("echo", "some notes")
    add_program(
        machine, "tool", f"#!{machine.python}\nimport os; print('LD_PRELOAD' in os.environ)"
    )
    assert machine.snugmem("run", "--", "./tool").stdout == "True\n"
    for words in (["echo"], ["--", "echo"]):
        assert machine.snugmem("run", *words, "ran").stdout == "ran\n"


def test_a_script_whose_runtime_needs_the_stand_in_is_told(machine):
    machine.add_cupy()
    machine.write("jax.py", DRIVER + "malloc(1)")
    (message,) = machine.job("import jax").stderr.splitlines()
    assert "jax went round snugmem" in message
    assert machine.job("import jax, cupy; cupy.alloc(1)").stderr == ""


def test_a_program_does_not_inherit_the_signals_that_python_ignores(machine):
    result = machine.snugmem("run", "grep", "SigIgn", "/proc/self/status")
    assert int(result.stdout.split()[1], 16) & (1 << 12 | 1 << 24) == 0


def test_cupy_and_the_driver_share_one_pool_one_summary_and_one_trace(machine):
    machine.add_cupy()
    code = """
block = malloc(600 * MIB)
assert snugmem.stats().live_bytes == 600 * MIB
small = malloc(2 * MIB)
assert driver.cuMemFree_v2(block) == 0
array = cupy.alloc(600 * MIB)
snugmem.sleep(discard="default")
assert snugmem.stats().held_bytes >= 2 * MIB
"""
    options = ["--summary", "--trace=t.csv", "--page-size=2MiB"]
    result = machine.snugmem("run", *options, "--", machine.python, "-c", PRELUDE + DRIVER + code)
    assert re.findall(r"peak held [^(]*", result.stderr) == ["peak held 602.00 MiB "]
    assert [path.name for path in machine.folder.iterdir()] == ["t.csv"]
    assert (machine.folder / "t.csv").read_text().count("\na,") == 3


def test_install_refuses_to_start_a_second_pool(machine):
    code = DRIVER + "malloc(1); import snugmem; snugmem.install()"
    result = machine.snugmem("run", "env", "PYTHONPATH=", machine.python, "-c", code, status=1)
    assert "InstallError: CUDA has started" in result.stderr


@pytest.mark.parametrize(
    ("torch", "env", "output"),
    [
        ({}, {}, "shim installed\nNone\n"),
        ({"version": "2.6.0+cu124"}, {}, "backend:cudaMallocAsync\n"),
        ({"cuda": None}, {}, "backend:cudaMallocAsync\n"),
        ({}, {"CXX": "no-such-c++"}, "backend:cudaMallocAsync\n"),
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "backend:cudaMallocAsync\n"),
        ({"version": "2.6.0"}, {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}, "backend:native\n"),
    ],
)
def test_pytorch_gets_the_shim_if_it_can_and_the_user_has_not_chosen(machine, torch, env, output):
    machine.add_torch(**torch)
    assert machine.snugmem("run", "--", machine.python, "-c", BACKEND, **env).stdout == output


def test_a_script_on_an_old_pytorch_gets_the_stand_in(machine):
    machine.add_torch(version="2.9.1+cu128")
    assert machine.job(BACKEND).stdout == "backend:cudaMallocAsync\n"
    refusal = machine.script("import snugmem; snugmem.install()", status=1).stderr
    assert "which serves any version" in refusal


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a driver")
def test_with_no_driver_the_environment_is_untouched(machine):
    code = "import os; print(sorted(os.environ.items()))"
    command = [sys.executable, "-c", code]
    plain = machine.run(
        "-c", f"import os; os.execv({sys.executable!r}, {command!r})", LD_LIBRARY_PATH=""
    )
    ours = machine.snugmem("run", "--spill=1g", "--", *command, LD_LIBRARY_PATH="")
    assert (ours.stdout, ours.stderr) == (plain.stdout, "")
