"""How fast plain copies cross the bus, to and from pinned memory."""

import time

import torch

SIZE, COPIES, TRIES = 2**28, 8, 3


def bus_rate(directions: list[str]) -> float:
    """The most bytes a second each way, while all of `directions`, `in` and `out`, are busy."""
    lanes, times = [], []
    for direction in directions:
        host = torch.zeros(SIZE, dtype=torch.uint8, pin_memory=True)
        ends = (host.cuda(), host) if direction == "in" else (host, host.cuda())
        lanes.append((torch.cuda.Stream(), *ends))
    for _ in range(TRIES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for stream, target, source in lanes * COPIES:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return SIZE * COPIES / min(times)
