"""Time the CUDA runtime's allocation calls on the driver, and under `snugmem run`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import print_header, print_row

PAIRS = ["`cudaMalloc`", "`cudaMallocAsync`, default stream", "`cudaMallocAsync`, another stream"]
TURNS = 3


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/calls"
        source = Path(__file__).with_suffix(".cu")
        subprocess.run(["nvcc", "-std=c++17", "-O2", source, "-o", program], check=True)
        commands = [[program], [sys.executable, "-m", "snugmem", "run", "--", program]]
        turns = [[subprocess.check_output(it).split() for it in commands] for _ in range(TURNS)]
    print_header(["Allocation and free of 64 MiB", "The driver, ns", "snugmem, ns", "Ratio"])
    for row, name in enumerate(PAIRS):
        driver, ours = (median(float(turn[side][row]) for turn in turns) for side in (0, 1))
        print_row([name, f"{driver:,.0f}", f"{ours:,.0f}", f"{ours / driver:.3f}"])


if __name__ == "__main__":
    main()
