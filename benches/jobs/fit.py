"""Run each job on a card with 1.02 times its requested peak free, plus 64 MiB.

Exits with status 1 if a job does not finish, or reserves more than 1.02 times what it requests.
"""

import argparse
import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import GIB, Worker, WorkerError, allocator_name, print_header, print_row

RATIO = 1.02
MARGIN = 64 * 2**20


def read_peaks(path: Path) -> dict[str, int]:
    """The least requested peak of each job's passes, which gives the smallest card."""
    return {
        job: min(one["requested"] for its in passes.values() for one in its)
        for job, passes in json.loads(path.read_text()).items()
    }


def warm_up(worker: Worker) -> str | None:
    """Take a worker to the pause before its ballast. Returns what went wrong, if anything."""
    try:
        worker.read()
        failure = worker.ask("warm up").get("out_of_memory")
    except WorkerError as error:
        failure = str(error)
    if failure is None:
        return None
    worker.stop()
    return f"in the warm-up: {failure}"


def finish(worker: Worker) -> tuple[bool, list[str]]:
    """Run the pass under the ballast. Returns whether it met the target, and its table cells."""
    try:
        result = worker.ask("finish")
    except WorkerError as error:
        return False, [f"no: {error}"]
    if "out_of_memory" in result:
        worker.stop()
        return False, [f"no: {' '.join(result['out_of_memory'].split())}"]
    if status := worker.wait():
        return False, [f"no: exit status {status}"]
    ratio = result["reserved"] / result["requested"]
    figures = [f"{result['requested'] / GIB:.3f}", f"{ratio:.4f}", f"{result['seconds']:.3f}"]
    return ratio <= RATIO, ["yes", *figures]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peaks", type=Path, help="a file from steps.py --json")
    parser.add_argument("--jobs", nargs="+", metavar="JOB", help="default: all in that file")
    parser.add_argument("--allocator", type=allocator_name, default="snugmem", metavar="NAME")
    parser.add_argument(
        "--together", type=int, default=3, metavar="N", help="warm-ups at a time (default: 3)"
    )
    arguments = parser.parse_args()
    peaks = read_peaks(arguments.peaks)
    if unknown := set(arguments.jobs or ()) - set(peaks):
        parser.error(f"{arguments.peaks} has no job called {min(unknown)}")
    cards = {job: (RATIO * peaks[job] + MARGIN) / GIB for job in arguments.jobs or peaks}

    have_all_fitted = True
    with contextlib.ExitStack() as stack:
        workers = {}
        for job, gib in cards.items():
            workers[job] = Worker(arguments.allocator, job, "--device-gib", str(gib))
            stack.callback(workers[job].stop)
        # Every warm-up ends before the first ballast, so that no other process takes or gives
        # back memory during a pass that counts.
        with ThreadPoolExecutor(arguments.together) as threads:
            failures = list(threads.map(warm_up, workers.values()))
        print_header(
            ["Job", "Free GiB", "Finished", "Requested GiB", "Reserved/requested", "Seconds"]
        )
        for (job, worker), failure in zip(workers.items(), failures, strict=True):
            has_fitted, cells = (False, [f"no: {failure}"]) if failure else finish(worker)
            print_row([job, f"{cards[job]:.3f}", *cells])
            have_all_fitted &= has_fitted
    return 0 if have_all_fitted else 1


if __name__ == "__main__":
    sys.exit(main())
