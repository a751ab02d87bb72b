"""`install()`: what it leaves alone, what it refuses and what it reports."""

import pytest

INSTALL = """
import snugmem
try:
    snugmem.install()
except snugmem.InstallError as error:
    raise SystemExit(str(error))
"""


def test_it_starts_nothing_until_the_users_own_import(machine):
    machine.add_torch()
    machine.add_cupy()
    result = machine.script("""
        import os, sys, snugmem
        snugmem.install(summary=True, trace="t.csv")
        assert snugmem.stats() == snugmem.stats(1) == snugmem.Stats()
        assert not {"torch", "cupy"} & set(sys.modules)
        assert len(os.listdir("/proc/self/task")) == 1
        assert "libcuda" not in open("/proc/self/maps").read()
        print("importing", flush=True)
        import torch
        print(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)
    """)
    assert result.stdout == "importing\nshim installed\nSourceFileLoader SourceFileLoader\n"


def test_it_follows_an_import_and_a_second_call_does_nothing(machine):
    machine.add_torch()
    result = machine.script("""
        import os, torch, snugmem
        snugmem.install()
        torch.started = True
        snugmem.install(page_size="4MiB")
        assert "SNUGMEM_PAGE_SIZE" not in os.environ
    """)
    assert result.stdout == "shim installed\n"


def test_a_program_that_installs_also_works_under_run(machine):
    machine.add_torch()
    result = machine.job("import torch; torch.started = True\n" + INSTALL)
    assert result.stdout == "shim installed\n"


def test_after_cuda_has_started(machine):
    machine.add_torch()
    result = machine.script("import torch; torch.started = True\n" + INSTALL, status=1)
    assert "before the first use of the GPU" in result.stderr
    assert machine.compilations() == []


def test_a_refusal_by_the_shim_fails_every_import(machine):
    machine.add_torch()
    code = """
        import snugmem
        for attempt in range(2):
            try:
                import torch
            except snugmem.InstallError as error:
                print(str(error).partition(": call snugmem.install() before")[0])
    """
    assert machine.job(code, FAKE_SHIM_REFUSAL="too late").stdout == "too late\n" * 2


@pytest.mark.parametrize(
    ("torch", "env", "cause", "advice"),
    [
        ({"version": "2.11.0+cpu", "cuda": None}, {}, "CPU-only", "install a CUDA build"),
        ({"cuda": None, "hip": "7.0"}, {}, "ROCm", "install a CUDA build"),
        ({}, {"CXX": "", "PATH": ""}, "needs a C++ compiler", "install g++"),
        ({}, {"CXX": "no-such-c++"}, "'no-such-c++'", "set CXX"),
        # A real compiler, and a PyTorch with no headers.
        ({}, {"CXX": "c++"}, "does not compile for PyTorch 2.12.0.dev1+cu130", "upgrade snugmem"),
    ],
)
def test_a_fault_gives_one_message(machine, torch, env, cause, advice):
    machine.add_torch(**torch)
    for start in (machine.script, machine.job):
        result = start(INSTALL + "print('ran')", status=1, **env)
        (message,) = result.stderr.splitlines()
        assert cause in message
        assert advice in message
        assert result.stdout == ""


def test_a_cpu_only_pytorch_does_not_keep_cupy_from_being_served(machine):
    machine.add_torch(cuda=None)
    machine.add_cupy()
    result = machine.job("import torch, cupy; assert cupy.alloc")
    (message,) = result.stderr.splitlines()
    assert "CPU-only" in message


def test_with_neither_library_it_says_so_and_goes_on(machine):
    machine.write("torch/notes.txt")
    (message,) = machine.job(INSTALL).stderr.splitlines()
    assert "neither PyTorch nor CuPy" in message


@pytest.mark.parametrize(
    "argument", ["page_size=-1", "page_size=True", "page_size='20MB'", "summary=7", "trace=True"]
)
def test_a_bad_setting_is_refused_by_name(machine, argument):
    result = machine.script(f"import snugmem; snugmem.install({argument})", status=1)
    name, _, value = argument.partition("=")
    assert f"ValueError: invalid value {value} for {name}: " in result.stderr


def test_allocator_settings_are_honoured_or_reported_once(machine):
    machine.add_torch()
    code = """
        import os, subprocess, sys
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = (
            "expandable_segments:True, roundup_power2_divisions:[256:1,>:8],"
            "per_process_memory_fraction:0.5,pinned_num_register_threads:8"
        )
        import torch
        subprocess.run([sys.executable, "-c", "import torch"])
    """
    machine.script(INSTALL)
    env = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}
    result = machine.job(code, **env)
    assert result.stdout == "shim installed\n" * 2
    assert [line.partition("ignored: ")[2] for line in result.stderr.splitlines()] == [
        "max_split_size_mb in PYTORCH_ALLOC_CONF",
        "expandable_segments, roundup_power2_divisions in PYTORCH_CUDA_ALLOC_CONF",
    ]
    assert machine.job(code, LOCAL_RANK="1", **env).stderr == ""


@pytest.mark.parametrize(("value", "times"), [("True", 0), ("False", 1)])
def test_reuse_in_a_capture_cannot_be_turned_off_and_says_so(machine, value, times):
    machine.add_torch()
    key = "graph_capture_record_stream_reuse"
    result = machine.job("import torch", PYTORCH_ALLOC_CONF=f"{key}:{value}")
    assert result.stderr.count(f"ignored: {key}") == times
