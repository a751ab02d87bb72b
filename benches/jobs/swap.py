"""Time jobs with swap and with spill on a card that is too small, and compare their results."""

import argparse
import contextlib
import ctypes
import sys
from collections.abc import Iterator
from math import inf
from statistics import geometric_mean
from typing import Any

from harness import GIB, Worker, WorkerError, print_header, print_row
from steps import time_in_turns, warm_up

JOBS = [
    "diffusion-sample",
    "resnet-multiscale",
    "llama-lora-varlen",
    "gpt2-train-fixed",
    "llama-generate",
    "gnn-minibatch",
    "llama-train-varlen",
    "llama-accumulate",
    "moe-train",
]
PARTS = ["room", "times", "results"]
PINNED_GIB = [22, 12]
"""What the largest job needs on half its peak, with swap and with spill."""
PASSES = 3
"""With room and near the peak, one pass of a job varies by more than the allocators differ."""
NEAR_PEAK = 0.9
Pass = dict[str, Any]
"""A worker's answer. It is empty if there has been none."""


class Card:
    """The first GPU, which this process fills, so that no allocator of a job's can tell how."""

    def __init__(self) -> None:
        self._driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise WorkerError(f"{function} gave CUDA error {status}")

    @contextlib.contextmanager
    def with_free(self, size: float) -> Iterator[None]:
        free, total, ballast = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_uint64()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        self._call("cuMemAlloc_v2", ctypes.byref(ballast), ctypes.c_size_t(free.value - int(size)))
        try:
            yield
        finally:
            self._call("cuMemFree_v2", ballast)


def print_bus(plain: Worker) -> None:
    rates = [plain.run(f"bus {it}")["rate"] / 1e9 for it in ("in", "out", "in out")]
    print("The bus moves {:.0f} GB/s in, {:.0f} out, and {:.0f} each way at once.\n".format(*rates))


def seconds(one_pass: Pass) -> float:
    """One that ran out of memory never ends."""
    return float(one_pass.get("seconds", inf))


def time_with_room(plain: Worker, swap: Worker, jobs: list[str]) -> None:
    print_header(["Job", "Seconds", "Slowdown with swap and room"])
    slowdowns = []
    for job in jobs:
        passes = time_in_turns([plain, swap], job, PASSES)
        room, ours = (min(map(seconds, passes[it.allocator])) for it in (plain, swap))
        slowdowns.append(ours / room)
        print_row([job, f"{room:.3f}", f"{slowdowns[-1]:.3f}"])
    print_row(["Geometric mean", "", f"{geometric_mean(slowdowns):.3f}"])
    print()


def race(swap: Worker, spill: Worker | None, job: str, passes: int) -> tuple[Pass, Pass]:
    """The best pass of each. Spill gets as long as it takes to show that it is the slower."""
    ours: Pass = {}
    peer: Pass = {}
    for _ in range(passes):
        ours = min(swap.run(job), ours, key=seconds)
        if spill and not is_outrun(peer, ours):
            peer = min(spill.ask(f"within {seconds(ours)} {job}"), peer, key=seconds)
    return ours, peer


def is_outrun(peer: Pass, ours: Pass) -> bool:
    return bool(peer) and seconds(peer) > 2 * seconds(ours)


def time_squeezed(card: Card, workers: list[Worker], job: str, shares: list[float]) -> list[float]:
    """Print a job's rows, and return swap's slowdown at each share of its peak."""
    (plain, swap, spill), races = workers, list[tuple[Pass, Pass]]()
    before = plain.run(job)
    for share in shares:
        is_decided = any(is_outrun(peer, ours) for ours, peer in races)
        with card.with_free(share * before["requested"]):
            passes = PASSES if share >= NEAR_PEAK else 1
            races.append(race(swap, None if is_decided else spill, job, passes))
    # A host's speed drifts from minute to minute, so the time with room is taken on both sides.
    room = min(seconds(before), seconds(plain.run(job)))
    for share, (ours, peer) in zip(shares, races, strict=True):
        size = f"{share} of {before['requested'] / GIB:.2f} GiB"
        moved = [f"{ours[way] / GIB:.1f}" for way in ("fetched", "evicted")]
        times = [f"{room:.3f}", f"{seconds(ours) / room:.3f}", spill_cell(peer, room)]
        print_row([job, size, *times, *moved])
    return [seconds(ours) / room for ours, _ in races]


def spill_cell(peer: Pass, with_room: float) -> str:
    if "seconds" not in peer:
        return "out of memory" if peer else "not run"
    return f"{'over ' * peer['was_cut']}{peer['seconds'] / with_room:.3f}"


def time_jobs(card: Card, workers: list[Worker], jobs: list[str], shares: list[float]) -> None:
    print_bus(workers[0])
    for worker, gib in zip(workers[1:], PINNED_GIB, strict=True):
        worker.run(f"pin {gib}")
    print_header(["Job", "Card", "With room, s", "Swap", "Spill", "GiB in", "GiB out"])
    rows = [time_squeezed(card, workers, job, shares) for job in jobs]
    for share, column in zip(shares, zip(*rows, strict=True), strict=True):
        print_row(["Geometric mean", str(share), "", f"{geometric_mean(column):.3f}", "", "", ""])
    print()


def compare_job(card: Card, swap: Worker, job: str, reference: Pass, shares: list[float]) -> int:
    """Print a job's row, and return how many of its outputs differ from those with room."""
    counts = []
    for share in shares:
        with card.with_free(share * reference["requested"]):
            digests = swap.run(f"digests {job}")["digests"]
        counts.append(sum(a != b for a, b in zip(reference["digests"], digests, strict=True)))
    print_row([job, str(len(reference["digests"])), *map(str, counts)])
    return sum(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, metavar="JOB")
    parser.add_argument("--shares", nargs="+", type=float, default=[0.9, 0.75, 0.5])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    card, jobs, shares = Card(), options.jobs, sorted(options.shares, reverse=True)
    with contextlib.ExitStack() as stack:
        plain, swap = Worker("default"), Worker("snugmem", swap="32GiB")
        workers = [plain, swap, Worker("snugmem", spill="32GiB")]
        for worker in workers:
            stack.callback(worker.stop)
            worker.read()
        if {"room", "times"} & set(options.parts):
            warm_up(workers, jobs)
        # This comes first, because a pool that has been short goes on planning.
        if "room" in options.parts:
            time_with_room(plain, swap, jobs)
        if "times" in options.parts:
            time_jobs(card, workers, jobs, shares)
        if "results" in options.parts:
            print_header(["Job", "Outputs", *(f"That differ at {it}" for it in shares)])
            differing = 0
            for job in jobs:
                differing += compare_job(card, swap, job, plain.run(f"digests {job}"), shares)
            if differing:
                sys.exit("the results differ")


if __name__ == "__main__":
    try:
        main()
    except WorkerError as error:
        sys.exit(str(error))
