"""Put 10 GiB of weights and a captured graph to sleep and wake them, beside a pinned copy.

Exits with status 1 if the outputs differ in any bit.
"""

import sys

import torch
from bus import bus_rate, seconds
from harness import GIB, print_header, print_row
from torch import nn

import snugmem

WIDTH, LAYERS, CYCLES = 8192, 40, 4


def main() -> int:
    snugmem.install()
    torch.set_grad_enabled(False)
    speeds = bus_rate(["out"]), bus_rate(["in"])
    with torch.device("cuda"):
        layers = [(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS)]
        model = nn.Sequential(*(part for layer in layers for part in layer))
        batch = torch.randn(64, WIDTH)
    model(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(batch)
    graph.replay()
    expected = output.cpu()

    print(f"A pinned copy: {speeds[0] / 1e9:.1f} GB/s out, {speeds[1] / 1e9:.1f} GB/s back\n")
    print_header(["Cycle", "Held GiB", "Freed", "Sleep ms", "Of pinned", "Wake ms", "Of pinned"])
    are_equal = True
    for cycle in range(1, CYCLES + 1):
        output.zero_()
        held, free = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
        times = [seconds(snugmem.sleep)]
        freed, saved = torch.cuda.mem_get_info()[0] - free, snugmem.stats().sleeping_bytes
        times.append(seconds(snugmem.wake))
        graph.replay()
        are_equal &= torch.equal(output.cpu(), expected)
        cells = [str(cycle), f"{held / GIB:.2f}", f"{freed / held:.1%}"]
        for taken, speed in zip(times, speeds, strict=True):
            cells += [f"{1e3 * taken:.0f}", f"{saved / taken / speed:.0%}"]
        print_row(cells)
    print(f"\nSame outputs: {are_equal}")
    return 0 if are_equal else 1


if __name__ == "__main__":
    sys.exit(main())
