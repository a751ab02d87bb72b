"""How fast plain copies cross the bus, to and from pinned memory."""

import time
from collections.abc import Callable

import torch

SIZE, COPIES, TRIES = 2**28, 8, 3


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def bus_rate(directions: list[str]) -> float:
    """The most bytes a second each way, while all of `directions`, `in` and `out`, are busy."""
    lanes = []
    for direction in directions:
        host = torch.zeros(SIZE, dtype=torch.uint8, pin_memory=True)
        ends = (host.cuda(), host) if direction == "in" else (host, host.cuda())
        lanes.append((torch.cuda.Stream(), *ends))

    def copy() -> None:
        for stream, target, source in lanes * COPIES:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)

    return SIZE * COPIES / min(seconds(copy) for _ in range(TRIES))
