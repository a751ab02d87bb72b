"""Replay traces through PyTorch's allocator interface, driver calls included."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from harness import Worker, WorkerError, print_header, print_row

HERE = Path(__file__).parent
ALLOCATORS = ["default", "expandable", "cudaMallocAsync", "snugmem", "snugmem, external streams"]


def compile_player(output: Path) -> None:
    from torch.utils import cpp_extension

    includes = [f"-isystem{folder}" for folder in cpp_extension.include_paths("cuda")]
    libraries = [f"-L{folder}" for folder in cpp_extension.library_paths()]
    flags = ["-std=c++20", "-O2", "-fPIC", "-shared", *includes, *libraries]
    source = str(HERE / "replay.cpp")
    subprocess.run(["c++", *flags, source, "-lc10", "-lc10_cuda", "-o", str(output)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="?", type=Path, default=HERE.parent.parent / "traces")
    traces = sorted(parser.parse_args().traces.glob("*.csv.gz"))
    if not traces:
        parser.error("the directory has no .csv.gz file")

    with contextlib.ExitStack() as stack:
        player = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "player.so"
        workers = [
            Worker(name.partition(",")[0], str(player), name, script=HERE / "replay_worker.py")
            for name in ALLOCATORS
        ]
        for worker in workers:
            stack.callback(worker.stop)
        compile_player(player)
        for worker in workers:
            worker.read()

        print("Each cell has held/live, cold milliseconds, and warm nanoseconds an event.\n")
        print_header(["Trace", *ALLOCATORS])
        rows = []
        for trace in traces:
            rows.append([worker.ask(str(trace))["figures"] for worker in workers])
            print_row([trace.name.removesuffix(".csv.gz"), *map(cell, rows[-1])])
    columns = zip(*rows, strict=True)
    means = ([geometric_mean(it) for it in zip(*column, strict=True)] for column in columns)
    print_row(["Geometric mean", *map(cell, means)])


def cell(figures: list[float]) -> str:
    return "{:.3f}, {:.0f}, {:.0f}".format(*figures)


if __name__ == "__main__":
    try:
        main()
    except WorkerError as error:
        sys.exit(str(error))
