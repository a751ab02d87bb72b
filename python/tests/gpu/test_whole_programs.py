"""Programs from their start to their exit: `install()`, `run` and its options."""

import os
import re
import signal
from pathlib import Path

import pytest
import torch

import snugmem

from .processes import BACKEND, RUN, Launcher, script
from .tensors import LARGE, filled, holds


@pytest.mark.slow
@pytest.mark.snugmem_only
def test_training_is_bit_identical(launcher: Launcher) -> None:
    children = launcher.python(script("train")), launcher.python(*RUN, script("train"))
    plain, snug = (child.report() for child in children)
    assert (plain["backend"], snug["backend"]) == ("native", "snugmem")
    assert len(set(plain["losses"])) == len(plain["losses"]) > 1
    assert snug["losses"] == plain["losses"]
    assert snug["weights"] == plain["weights"]


@pytest.mark.slow
@pytest.mark.snugmem_only
def test_a_run_gives_a_summary_and_a_trace_that_replays(launcher: Launcher, tmp_path: Path) -> None:
    trace = str(tmp_path / "trace.csv")
    job = launcher.python(*RUN, "--summary", "--trace", trace, script("train"))
    peak = job.report()["requested peak"]
    for word in ("live", "held", "driver"):
        assert word in job.stderr.lower()

    replay = launcher.python("-m", "snugmem", "replay", trace, "--verify", "--json")
    assert replay.report()["peak_live_bytes"] == peak > 0


@pytest.mark.slow
def test_a_module_gets_its_arguments_and_exits_cleanly(launcher: Launcher) -> None:
    folders = [str(Path(script("unfinished")).parent), os.environ.get("PYTHONPATH", "")]
    arguments = "-m", "unfinished", "--summary", "a b"
    child = launcher.python(*RUN, *arguments, PYTHONPATH=os.pathsep.join(filter(None, folders)))
    assert child.report(status=7) == {"backend": BACKEND, "arguments": ["--summary", "a b"]}
    assert not re.search("error|panic|terminate|exception", child.stderr, re.IGNORECASE)


@pytest.mark.slow
def test_a_signal_reaches_the_program(launcher: Launcher) -> None:
    child = launcher.python(*RUN, script("unfinished"), "--wait")
    child.wait_for_output()
    child.process.send_signal(signal.SIGTERM)
    assert child.report(status=-signal.SIGTERM)["backend"] == BACKEND


@pytest.mark.slow
@pytest.mark.snugmem_only
def test_a_forked_child_starts_cuda_after_install(launcher: Launcher) -> None:
    reports = launcher.python(script("fork_after_install")).reports()
    assert reports == [{"backend": "snugmem", "sum": 1024, "live": 4096}] * 2


@pytest.mark.slow
@pytest.mark.snugmem_only
def test_install_after_cuda_has_started_says_what_to_do(launcher: Launcher) -> None:
    report = launcher.python(script("late_install")).report()
    assert "CUDA" in report["message"]
    assert "before" in report["message"]
    assert (report["backend"], report["sum"]) == ("native", 2048)


@pytest.mark.snugmem_only
def test_a_second_install_does_nothing() -> None:
    tensor = filled(LARGE, 1)
    allocated = torch.cuda.memory_allocated()
    snugmem.install()
    assert torch.cuda.memory_allocated() == allocated
    assert holds(tensor, 1)


@pytest.mark.slow
@pytest.mark.snugmem_only
@pytest.mark.parametrize(
    ("variable", "needless"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", ["expandable_segments:True", "max_split_size_mb:128"]),
        ("PYTORCH_ALLOC_CONF", ["garbage_collection_threshold:0.8", "backend:cudaMallocAsync"]),
    ],
)
def test_each_setting_is_honoured_or_reported_once(
    launcher: Launcher, variable: str, needless: list[str]
) -> None:
    honoured = ["per_process_memory_fraction:0.03125", "pinned_num_register_threads:2"]
    settings = {variable: ",".join(honoured + needless)}
    child = launcher.python(*RUN, script("settings"), **settings)
    assert child.report() == {"backend": "snugmem", "fits": [True, False], "sum": 1024}
    ours = "".join(line for line in child.stderr.splitlines() if line.startswith("snugmem:"))
    for setting in honoured + needless:
        key = setting.partition(":")[0]
        assert ours.count(key) == (setting in needless), child.stderr
