"""Tensors whose contents show whether something else has used their memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

KIB = 2**10
MIB = 2**20
GIB = 2**30

SMALL = 4 * KIB
LARGE = 96 * MIB
SIZES = (SMALL, 3 * MIB, LARGE)
"""A block in the small range, one within a large page, and one that spans several."""


def filled(size: int, value: int) -> torch.Tensor:
    """A tensor of `size` bytes, each of which is `value`."""
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def holds(tensor: torch.Tensor, value: int) -> bool:
    least, most = tensor.aminmax()
    return least.item() == most.item() == value


class Bystanders:
    """Tensors that take whatever memory is free, and overwrite it."""

    def __init__(self, *sizes: int) -> None:
        self._tensors = [filled(size, 255) for size in sizes for _ in range(4)]

    def are_intact(self) -> bool:
        return all(holds(tensor, 255) for tensor in self._tensors)


def stall() -> None:
    """Keep the current stream busy for about 50 ms, so that the host runs ahead of it."""
    torch.cuda._sleep(100_000_000)


def statistic(name: str) -> int:
    value: int = torch.cuda.memory_stats()[name]
    return value


@contextlib.contextmanager
def room_for(size: int) -> Iterator[int]:
    """Let the process reserve only `size` more bytes. Gives the limit."""
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + size
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield limit
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def covers(segments: list[dict[str, Any]], tensor: torch.Tensor) -> bool:
    """Whether a tensor starts in one of a snapshot's segments."""
    return any(0 <= tensor.data_ptr() - each["address"] < each["total_size"] for each in segments)


def small_model() -> torch.nn.Module:
    """The same weights at every call."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(256, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 256)
    return torch.nn.Sequential(*layers).cuda()


def batches(count: int) -> list[torch.Tensor]:
    """Inputs for `small_model`, each with a clearly different loss."""
    return [torch.randn(512, 256, device="cuda") * (1 + index) for index in range(count)]
