"""Times `snugmem explain` on a large snapshot, against Python merely opening the file.

The snapshot is made here. Its sizes and its order come from a trace of a real job, repeated, and
it has the layout that PyTorch 2.11 writes: a list of frames for each stack, of dicts that are
shared. It needs Linux or macOS, and no PyTorch.
"""

import argparse
import csv
import gzip
import itertools
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]
TRACE = REPOSITORY / "traces/gpt2-train-fixed.csv.gz"
TORCH = "/usr/lib/python3/dist-packages/torch/nn/modules/module.py"
# Python leaves without freeing its objects, which is no part of opening the file.
LOAD = "import gc, os, pickle, sys; {}kept = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"

Record = dict[str, Any]


def stacks(depth: int) -> list[list[Record]]:
    """Some hundreds of stacks. Past 16 frames, the inner ones are C++, as PyTorch records them."""

    def frames(count: int, name: str, file: str, line: int) -> list[Record]:
        return [{"name": f"{name}{n}", "filename": file, "line": line} for n in range(count)]

    native = frames(max(depth - 16, 0), "at::native::op", "??", 0)
    torch = frames(min(depth, 16) - 1, "_call_impl", TORCH, 1790)
    return [native + torch + frames(1, "forward", "model.py", line) for line in range(1, 301)]


def rows() -> Iterator[tuple[int, int | None]]:
    """The trace without end: the id of a block, and its size or `None` at its free."""
    with gzip.open(TRACE, "rt") as file:
        table = [row for row in csv.DictReader(file) if row["op"] in "af"]
    once = [(int(row["id"]), int(row["bytes"]) if row["op"] == "a" else None) for row in table]
    left = [(block, None) for block, size in dict(once).items() if size is not None]
    return itertools.cycle(once + left)


def write_snapshot(path: Path, events: int, depth: int) -> None:
    known = stacks(depth)
    history: list[Record] = []
    live: dict[int, Record] = {}

    def record(actions: list[str], block: Record, frames: list[Record]) -> None:
        for action in actions:
            history.append(
                {
                    "action": action,
                    "addr": block["address"],
                    "size": block["size"],
                    "stream": 0,
                    "time_us": 1_800_000_000_000_000 + 7 * len(history),
                    "compile_context": "N/A",
                    "user_metadata": "",
                    "frames": frames,
                }
            )

    for number, size in rows():
        if len(history) >= events:
            break
        frames = list(known[number % len(known)])
        if size is None:
            record(["free_requested", "free_completed"], live.pop(number), frames)
        else:
            block = {"address": (1 << 46) + (number << 31), "size": size, "requested_size": size}
            live[number] = block | {"state": "active_allocated", "frames": frames}
            record(["alloc"], block, frames)
    segment = {"device": 0, "address": 1 << 46, "total_size": 16 << 30, "stream": 0}
    segments = [segment | {"blocks": list(live.values())}]
    with path.open("wb") as file:
        pickle.dump({"segments": segments, "device_traces": [history]}, file, protocol=4)


def measure(command: list[str | Path]) -> tuple[float, float]:
    """The seconds and the most resident MiB of one run."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {command}")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--snugmem", type=Path, default=REPOSITORY / "target/release/snugmem")
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--frames", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    print("| Frames | File | `explain --html` | Page | `pickle.load` | With `gc.disable()` |")
    print("|--:|--:|--:|--:|--:|--:|")
    for depth in args.frames:
        with tempfile.TemporaryDirectory() as folder:
            snapshot, page = Path(folder, "snapshot.pickle"), Path(folder, "page.html")
            # A child's peak memory counts from its parent's, so this process must stay small.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_snapshot, (snapshot, args.events, depth))
            explain = [args.snugmem, "explain", snapshot]
            found = json.loads(subprocess.check_output([*explain, "--json"]))
            if found["events"] < args.events or "file" not in found["sources"][0]:
                sys.exit("the snapshot was not read in full")

            loads = [
                [sys.executable, "-c", LOAD.format(it), snapshot] for it in ("", "gc.disable(); ")
            ]
            commands: list[list[Any]] = [[*explain, "--html", page], *loads]
            turns = [[measure(command) for command in commands] for _ in range(args.runs)]
            ours, *theirs = (
                "{:.2f} s, {:.0f} MiB".format(*min(it)) for it in zip(*turns, strict=True)
            )
            file_mb, page_mb = (f"{path.stat().st_size / 1e6:.1f} MB" for path in (snapshot, page))
            print("|", " | ".join([str(depth), file_mb, ours, page_mb, *theirs]), "|", flush=True)


if __name__ == "__main__":
    main()
