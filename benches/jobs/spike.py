"""Train through one oversized batch on a card that is too small for it, and with room.

Exits with status 1 if the losses differ in any bit.
"""

import copy
import gc
import importlib
import os
import sys
import time
from statistics import median
from typing import Any, NamedTuple

import torch
from harness import GIB, print_header, print_row
from torch import nn

import snugmem

workloads: Any = importlib.import_module("workloads")

WORDS, WIDTH, LENGTH, BATCH, OVERSIZED_BATCH, STEPS = 8192, 1024, 512, 16, 24, 15


class Run(NamedTuple):
    losses: list[str]
    usual_peak: int
    peak: int
    spilled: int
    seconds: dict[str, float]


class Trainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            layers = [nn.TransformerEncoderLayer(WIDTH, 16, batch_first=True) for _ in range(8)]
            self.model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        self.average: nn.Module | None = None
        self.losses: list[str] = []

    def step(self, batch: int = BATCH, starts_average: bool = False) -> float:
        """Take one step, and return its seconds. A running average is a long-lived block."""
        start = time.perf_counter()
        words = torch.randint(WORDS, (batch, LENGTH), device="cuda")
        loss = nn.functional.cross_entropy(self.model(words).flatten(0, 1), words.flatten())
        if starts_average:
            self.average = copy.deepcopy(self.model).requires_grad_(False)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            for mean, weight in zip(
                self.average.parameters(), self.model.parameters(), strict=True
            ):
                mean.lerp_(weight.detach(), 0.01)
            loss = loss.detach() + mean.sum()
        self.losses.append(loss.item().hex())
        return time.perf_counter() - start

    def usual_steps(self) -> float:
        return median(self.step() for _ in range(STEPS))


def train() -> Run:
    gc.collect()
    torch.cuda.empty_cache()
    trainer = Trainer()
    torch.cuda.reset_peak_memory_stats()
    seconds = {"Before": trainer.usual_steps()}
    usual_peak = snugmem.stats().peak_live_bytes
    seconds["The oversized batch"] = trainer.step(OVERSIZED_BATCH)
    seconds["After it"] = trainer.usual_steps()
    trainer.step(OVERSIZED_BATCH, starts_average=True)
    seconds["After one that made long-lived blocks"] = trainer.usual_steps()
    snugmem.unspill()
    seconds["After `unspill()`"] = trainer.usual_steps()
    stats = snugmem.stats()
    return Run(trainer.losses, usual_peak, stats.peak_live_bytes, stats.peak_spilled_bytes, seconds)


def main() -> int:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    snugmem.install(spill="8GiB")
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("high")
    room = train()
    gc.collect()
    torch.cuda.empty_cache()
    workloads.leave_free(card := 1.12 * room.usual_peak / GIB)
    tight = train()

    print_header(["Step", "With room, ms", "On the small card, ms", "Ratio"])
    for step, seconds in room.seconds.items():
        slower = tight.seconds[step]
        print_row([step, f"{1e3 * seconds:.1f}", f"{1e3 * slower:.1f}", f"{slower / seconds:.3f}"])
    print(
        f"\nCard {card:.2f} GiB, peak {room.peak / GIB:.2f} GiB, "
        f"spilled {tight.spilled / GIB:.2f} GiB. Same losses: {room.losses == tight.losses}"
    )
    return 0 if room.losses == tight.losses else 1


if __name__ == "__main__":
    sys.exit(main())
