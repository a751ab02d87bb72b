"""The process in which one allocator replays the traces named on stdin."""

import csv
import ctypes
import gzip
import json
import sys

import torch

WARM_PASSES = 6


def read(path: str) -> tuple[list[int], int, int]:
    """The events as `replay.cpp` takes them, how many of them the trace has, and its live peak."""
    events: list[int] = []
    live: dict[str, tuple[int, int, int]] = {}
    streams: dict[str, int] = {}
    total = peak = 0
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(line for line in file if not line.startswith("#")):
            if row["op"] == "a":
                stream = streams.setdefault(row["stream"], len(streams))
                event = live[row["id"]] = (len(events) // 3, max(int(row["bytes"]), 1), stream)
                events += event
                total += event[1]
                peak = max(peak, total)
            elif row["op"] == "f":
                block, size, stream = live.pop(row["id"])
                events += (block, 0, stream)
                total -= size
    timed = len(events) // 3
    for block, _, stream in live.values():
        events += (block, 0, stream)
    return events, timed, peak


def measure(player: ctypes.CDLL, allocator: str, path: str) -> list[float]:
    events, timed, peak = read(path)
    streams = [torch.cuda.Stream() for _ in range(max(events[2::3]) + 1)]
    is_async = allocator == "cudaMallocAsync"
    if not allocator.endswith("external streams"):
        # As in a job, the allocator meets each as a stream of PyTorch's, which is never destroyed.
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.empty(1, device="cuda")
    arguments = (
        ctypes.c_bool(is_async),
        (ctypes.c_int64 * len(events))(*events),
        ctypes.c_size_t(timed),
        ctypes.c_size_t(len(events) // 3),
        (ctypes.c_void_p * len(streams))(*(stream.cuda_stream for stream in streams)),
    )

    def restart() -> int:
        """Empty the allocator, and return the most that it has held."""
        held = int(player.restart_driver_pool() if is_async else torch.cuda.max_memory_reserved())
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return held

    restart()
    cold, held = player.play(*arguments), restart()
    warm = min(player.play(*arguments) for _ in range(WARM_PASSES))
    restart()
    return [held / peak, cold * 1e3, warm * 1e9 / timed]


def main() -> None:
    library, allocator = sys.argv[1:]
    torch.cuda.synchronize()
    print(json.dumps({"backend": torch.cuda.get_allocator_backend()}), flush=True)
    for line in sys.stdin:
        player = ctypes.CDLL(library)
        player.play.restype = ctypes.c_double
        player.restart_driver_pool.restype = ctypes.c_uint64
        figures = measure(player, allocator, line.strip())
        print(json.dumps({"figures": figures}), flush=True)


if __name__ == "__main__":
    main()
