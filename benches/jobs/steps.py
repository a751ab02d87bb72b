"""Time the jobs' steps on several allocators, in turns, and print a Markdown table."""

import argparse
import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, TypeVar

from harness import ALLOCATORS, GIB, Worker, WorkerError, allocator_name, print_header, print_row

T = TypeVar("T")
Passes = dict[str, list[dict[str, Any]]]
"""One job's passes, by allocator."""


def rotated(items: list[T], places: int) -> list[T]:
    places %= len(items)
    return items[places:] + items[:places]


def warm_up(workers: list[Worker], jobs: list[str]) -> None:
    """Run every job once in every worker: all at once, and then alone where that did not fit."""

    def jobs_that_did_not_fit(index: int) -> list[str]:
        order = rotated(jobs, index * len(jobs) // len(workers))
        return [job for job in order if "out_of_memory" in workers[index].ask(job)]

    with ThreadPoolExecutor(len(workers)) as threads:
        left_over = list(threads.map(jobs_that_did_not_fit, range(len(workers))))
    for worker, its_jobs in zip(workers, left_over, strict=True):
        for job in its_jobs:
            worker.run(job)


def time_in_turns(workers: list[Worker], job: str, repeats: int) -> Passes:
    passes: Passes = {worker.allocator: [] for worker in workers}
    for repeat in range(repeats):
        for worker in rotated(workers, repeat):
            passes[worker.allocator].append(worker.run(job))
    return passes


def print_job(job: str, passes: Passes) -> None:
    for allocator, its in passes.items():
        print_row(
            [
                job,
                allocator,
                f"{median(one['seconds'] for one in its):.3f}",
                " ".join(f"{one['seconds']:.3f}" for one in its),
                f"{max(one['requested'] for one in its) / GIB:.3f}",
                " ".join(f"{one['reserved'] / one['requested']:.4f}" for one in its),
            ]
        )


def print_means(results: dict[str, Passes], allocators: list[str]) -> None:
    seconds = {
        allocator: geometric_mean(
            median(one["seconds"] for one in passes[allocator]) for passes in results.values()
        )
        for allocator in allocators
    }
    peers = [allocator for allocator in allocators if not allocator.startswith("snugmem")]
    print()
    print_header(
        ["Geometric mean", "Seconds", *(f"Over {peer}" for peer in peers), "Reserved/requested"]
    )
    for allocator in allocators:
        ratio = geometric_mean(
            max(one["reserved"] / one["requested"] for one in passes[allocator])
            for passes in results.values()
        )
        over = (f"{seconds[allocator] / seconds[peer]:.3f}" for peer in peers)
        print_row([allocator, f"{seconds[allocator]:.3f}", *over, f"{ratio:.4f}"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", metavar="JOB", help="default: all")
    parser.add_argument(
        "--allocators",
        nargs="+",
        type=allocator_name,
        default=["default", "expandable", "snugmem"],
        metavar="NAME",
        help=f"{', '.join(ALLOCATORS)} or snugmem:PAGE_SIZE (default: the first three)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed passes (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every pass, for fit.py")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    allocators = list(dict.fromkeys(arguments.allocators))
    results: dict[str, Passes] = {}
    with contextlib.ExitStack() as stack:
        workers = [Worker(allocator) for allocator in allocators]
        for worker in workers:
            stack.callback(worker.stop)
        known, *_ = [worker.read()["jobs"] for worker in workers]
        jobs = arguments.jobs or known
        if unknown := set(jobs) - set(known):
            sys.exit(f"no job is called {min(unknown)}; choose from {', '.join(known)}")
        warm_up(workers, jobs)
        print_header(
            ["Job", "Allocator", "Median s", "Each pass", "Requested GiB", "Reserved/requested"]
        )
        for job in jobs:
            results[job] = time_in_turns(workers, job, arguments.repeats)
            print_job(job, results[job])
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    print_means(results, allocators)


if __name__ == "__main__":
    try:
        main()
    except WorkerError as error:
        sys.exit(str(error))
