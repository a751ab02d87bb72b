"""The process in which jobs run. It takes orders on stdin and answers in lines of JSON."""

import contextlib
import gc
import importlib
import io
import json
import os
import random
import signal
import sys
import time
from typing import Any

import torch
from bus import bus_rate

import snugmem

# Deterministic kernels need this. It is the default size on Hopper.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
workloads: Any = importlib.import_module("workloads")
USUAL_JOBS = list(workloads.JOBS)
# The others draw random numbers as they load, so a job that loaded them would get other shapes.
for module in ("cold_jobs", "peft", "torch_geometric.nn", "torchvision", "transformers"):
    importlib.import_module(module)

# What the jobs print goes to stderr, where it cannot pass for an answer.
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def answer(**fields: object) -> None:
    print(json.dumps(fields), file=answers, flush=True)


def peaks() -> dict[str, int]:
    stats = torch.cuda.memory_stats()
    return {
        # The back end `cudaMallocAsync` has only the second, and does not round it.
        "requested": stats["requested_bytes.all.peak"] or stats["allocated_bytes.all.peak"],
        "reserved": stats["reserved_bytes.all.peak"],
        "spilled": snugmem.stats().peak_spilled_bytes,
    }


def digests(job: str) -> list[str]:
    """Run a job with deterministic kernels, and give the sum of each output of each layer."""
    sums = []

    def note(module: Any, _inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and not list(module.children()):
            sums.append(output.detach().sum(dtype=torch.float32))

    torch.use_deterministic_algorithms(True)
    with torch.nn.modules.module.register_module_forward_hook(note):
        workloads.run(job)
    torch.use_deterministic_algorithms(False)
    return [total.hex() for total in torch.stack(sums).tolist()]


def run_within(seconds: float, job: str) -> dict[str, Any]:
    """As `workloads.run`, but it queues no more work once the time has run out."""

    def cut(_signal: int, _frame: object) -> None:
        # Nothing in a job catches this one.
        raise KeyboardInterrupt

    random.seed(1)
    torch.manual_seed(1)
    steps = workloads.JOBS[job]()
    next(steps)
    torch.cuda.synchronize()
    signal.signal(signal.SIGALRM, cut)
    start, was_cut = time.perf_counter(), False
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        for _ in steps:
            pass
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        was_cut = True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    torch.cuda.synchronize()
    return {"seconds": time.perf_counter() - start, "was_cut": was_cut}


def pin(gib: int) -> None:
    """Have spill or swap make so many host pages, which it keeps, by passing a limit of 8 GiB."""
    torch.cuda.set_per_process_memory_fraction(8 * 2**30 / torch.cuda.mem_get_info()[1])
    _ = [torch.zeros(2**30, dtype=torch.uint8, device="cuda") for _ in range(8 + gib)]
    torch.cuda.set_per_process_memory_fraction(1.0)


def one_pass(words: list[str]) -> dict[str, Any]:
    match words:
        case ["digests", job]:
            return {"digests": digests(job)}
        case ["within", seconds, job]:
            return run_within(float(seconds), job)
        case ["pin", gib]:
            pin(int(gib))
            return {}
        case ["bus", *directions]:
            return {"rate": bus_rate(directions)}
        case [job, free_gib]:
            workloads.leave_free(float(free_gib))
    return {"seconds": workloads.run(words[0])}


def time_passes() -> None:
    """Run one pass of each job named on stdin, with an emptied cache in between.

    A number after the name is the GiB to leave free on the card, from then on. Before it,
    `digests` asks for its results, and `within SECONDS` limits its time.
    `pin GIB` and `bus DIRECTIONS` run no job.
    """
    torch.cuda.synchronize()  # Starts CUDA, without which the peaks cannot be reset.
    answer(jobs=USUAL_JOBS, backend=torch.cuda.get_allocator_backend())
    for line in sys.stdin:
        if line == "trim_host\n":
            answer(trimmed=snugmem.trim_host())
            continue
        # cuBLAS keeps a workspace for each stream, which would count towards this job's peak.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = snugmem.stats()
        try:
            result = one_pass(line.split()) | peaks()
            result["fetched"] = snugmem.stats().fetched_bytes - before.fetched_bytes
            result["evicted"] = snugmem.stats().evicted_bytes - before.evicted_bytes
        except torch.OutOfMemoryError as error:
            result = {"out_of_memory": str(error)}
        gc.collect()
        torch.cuda.empty_cache()
        answer(**result)


def pause() -> None:
    answer(backend=torch.cuda.get_allocator_backend())
    if not sys.stdin.readline():
        sys.exit("the driver has gone")


def run_with_pauses() -> None:
    """Run the command `workloads.py`, pausing before its warm-up and before its ballast."""
    leave_free = workloads.leave_free

    def pause_then_leave_free(gib: float) -> None:
        pause()
        leave_free(gib)

    workloads.leave_free = pause_then_leave_free
    pause()
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            workloads.main()
    except torch.OutOfMemoryError as error:
        answer(out_of_memory=str(error))
    else:
        answer(seconds=json.loads(output.getvalue().splitlines()[-1])["seconds"], **peaks())


if __name__ == "__main__":
    if sys.argv[1:]:
        run_with_pauses()
    else:
        time_passes()
