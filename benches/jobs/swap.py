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
from steps import rotated, warm_up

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
PARTS = ["times", "results"]
PINNED_GIB = [22, 12]
"""What the largest job needs on half its peak, with swap and with spill."""
PASSES = 3
"""With room and near the peak, one pass of a job varies by more than the allocators differ."""
NEAR_PEAK = 0.9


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


def seconds(one_pass: dict[str, Any]) -> float:
    """A pass that ran out of memory never ends."""
    return float(one_pass.get("seconds", inf))


def time_with_room(plain: Worker, swap: Worker, job: str) -> tuple[dict[str, Any], float]:
    """Print a job's row, and return PyTorch's best pass and swap's slowdown."""
    passes: dict[Worker, list[dict[str, Any]]] = {plain: [], swap: []}
    for turn in range(PASSES):
        for worker in rotated([plain, swap], turn):
            passes[worker].append(worker.run(job))
    room = min(passes[plain], key=seconds)
    slowdown = min(map(seconds, passes[swap])) / seconds(room)
    print_row([job, f"with room, {room['seconds']:.3f} s", f"{slowdown:.3f}", "", "", ""])
    return room, slowdown


def time_squeezed(
    card: Card, workers: list[Worker], job: str, room: dict[str, Any], share: float
) -> float:
    """Print a job's row at one share of its peak, and return swap's slowdown."""
    _, swap, spill = workers
    ours: dict[str, Any] = {}
    peer: dict[str, Any] = {}
    with card.with_free(share * room["requested"]):
        for turn in range(PASSES if share >= NEAR_PEAK else 1):
            ours = min(ours, swap.run(job), key=seconds)
            # Spill is given as long as it takes to show that it is the slower.
            if turn == 0 or seconds(peer) < 2 * seconds(ours):
                peer = min(peer, spill.ask(f"within {seconds(ours)} {job}"), key=seconds)
    slowdown = seconds(ours) / seconds(room)
    moved = [f"{ours[way] / GIB:.1f}" for way in ("fetched", "evicted")]
    size = f"{share} of {room['requested'] / GIB:.2f} GiB"
    print_row([job, size, f"{slowdown:.2f}", *moved, spill_cell(peer, room["seconds"])])
    return slowdown


def spill_cell(peer: dict[str, Any], with_room: float) -> str:
    if "seconds" not in peer:
        return "out of memory"
    return f"{'over ' * peer['was_cut']}{peer['seconds'] / with_room:.2f}"


def time_jobs(card: Card, workers: list[Worker], jobs: list[str], shares: list[float]) -> None:
    print_header(["Job", "Card", "Slowdown", "GiB in", "GiB out", "With spill"])
    # These come first, because a pool that has been short goes on planning.
    rooms = [time_with_room(workers[0], workers[1], job) for job in jobs]
    for worker, gib in zip(workers[1:], PINNED_GIB, strict=True):
        worker.run(f"pin {gib}")
    rows = [
        [slowdown, *(time_squeezed(card, workers, job, room, share) for share in shares)]
        for job, (room, slowdown) in zip(jobs, rooms, strict=True)
    ]
    for name, column in zip(["with room", *shares], zip(*rows, strict=True), strict=True):
        print_row(["Geometric mean", str(name), f"{geometric_mean(column):.3f}", "", "", ""])


def compare_job(
    card: Card, swap: Worker, job: str, reference: dict[str, Any], shares: list[float]
) -> int:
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
    card, jobs, shares = Card(), options.jobs, options.shares
    with contextlib.ExitStack() as stack:
        plain, swap = Worker("default"), Worker("snugmem", swap="32GiB")
        workers = [plain, swap, Worker("snugmem", spill="32GiB")]
        for worker in workers:
            stack.callback(worker.stop)
            worker.read()
        if "times" in options.parts:
            print_bus(plain)
            warm_up(workers, jobs)
            time_jobs(card, workers, jobs, shares)
        if "results" in options.parts:
            print()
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
