"""`--summary` and `--trace`, over the real pool and a fake driver."""

import json
import re
import signal

import pytest


@pytest.fixture(autouse=True)
def _cupy(machine):
    machine.add_cupy()


def peaks(machine):
    """The live peak that `replay` finds in each trace, with process ids left out of the names."""
    found = []
    for trace in machine.folder.glob("t.*"):
        report = json.loads(machine.snugmem("replay", trace, "--json", "--verify").stdout)
        found.append((re.sub(r"pid\d+", "pid", trace.name), report["peak_live_bytes"]))
    return sorted(found)


TWO_GPUS = """
    import cupy
    cupy.device = 1
    cupy.alloc(64 << 20)
    cupy.device = 0
    kept = cupy.alloc(8 << 20)
    raise ValueError
"""


def test_the_summary_has_a_line_for_each_gpu_also_after_an_exception(machine):
    lines = machine.job(TWO_GPUS, "--summary", "--page-size=16MiB", status=1).stderr.splitlines()
    assert sorted(re.sub(r"[\d.]+ ms$", "", line) for line in lines[-2:]) == [
        "snugmem: GPU 0: peak live 8.00 MiB, peak held 16.00 MiB (2.000 x live), "
        "worst waste 8.00 MiB, driver time ",
        "snugmem: GPU 1: peak live 64.00 MiB, peak held 64.00 MiB (1.000 x live), "
        "worst waste 0 B, driver time ",
    ]


def test_a_job_that_uses_no_gpu_says_so_and_leaves_an_empty_trace(machine):
    assert "no GPU memory" in machine.job("", "--summary", "--trace", "t.csv").stderr
    assert peaks(machine) == [("t.csv", 0)]


@pytest.mark.parametrize(("extension", "start"), [("csv", b"op"), ("csv.gz", b"\x1f\x8b")])
def test_each_gpu_has_a_trace_also_after_an_exception(machine, extension, start):
    machine.job(TWO_GPUS, "--trace", f"t.{extension}", status=1)
    assert peaks(machine) == [(f"t.{extension}", 64 << 20), (f"t.gpu0.{extension}", 8 << 20)]
    assert (machine.folder / f"t.{extension}").read_bytes().startswith(start)


def test_rows_name_blocks_and_streams(machine):
    code = """
        import cupy, snugmem
        snugmem.install(trace="t.csv")
        first = cupy.alloc(100)
        cupy.stream = cupy.Stream()
        cupy.alloc(200)
        del first
    """
    machine.script(code)
    rows = (machine.folder / "t.csv").read_text().split()
    assert rows == ["op,id,bytes,stream", "a,0,100,0", "a,1,200,1", "f,1,,", "f,0,,"]


def test_a_killed_job_leaves_a_valid_trace(machine):
    code = """
        import cupy, os, signal
        for _ in range(20000):
            cupy.alloc(1000)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    machine.job(code, "--trace", "t.csv.gz", status=-signal.SIGKILL)
    assert peaks(machine) == [("t.csv.gz", 1000)]


def test_each_rank_has_a_trace(machine):
    for rank in (0, 1):
        machine.job(f"import cupy; cupy.alloc({rank + 1})", "--trace", "t.csv", RANK=str(rank))
    assert peaks(machine) == [("t.csv", 1), ("t.rank1.csv", 2)]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_children_report_for_themselves(machine, method):
    code = f"""
        import cupy, multiprocessing, snugmem
        snugmem.install(summary=True, trace="t.csv")
        def work(size):
            cupy.alloc(size)
        if __name__ == "__main__":
            for size in (0, 100):
                child = multiprocessing.get_context({method!r}).Process(target=work, args=(size,))
                child.start()
                child.join()
            work(200)
    """
    child, parent = machine.script(code).stderr.splitlines()
    assert re.match(r"snugmem: pid\d+ GPU 0: peak live 100 B", child)
    assert parent.startswith("snugmem: GPU 0: peak live 200 B")
    assert peaks(machine) == [("t.csv", 200), ("t.pid.csv", 100)]


def test_a_fork_after_cuda_has_started_writes_nothing(machine):
    code = """
        import cupy, os
        array = cupy.alloc(100)
        if os.fork():
            os.wait()
        del array
    """
    assert len(machine.job(code, "--summary", "--trace", "t.csv").stderr.splitlines()) == 1
    assert (machine.folder / "t.csv").read_text().split()[1:] == ["a,0,100,0", "f,0,,"]
    assert peaks(machine) == [("t.csv", 100)]


def test_a_trace_that_cannot_be_written_is_reported_and_the_job_goes_on(machine):
    code = """
        import cupy, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for _ in range(20000):
            cupy.alloc(1000)
    """
    assert "the trace is incomplete: cannot write" in machine.job(code, "--trace", "t.csv").stderr
