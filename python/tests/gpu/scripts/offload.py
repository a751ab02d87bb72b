"""Offload every other tensor or layer of a model on a full GPU, and take the room as one block.

With `--whole-card`, a larger model fills the GPU first. Otherwise a memory fraction stands in for
that, which leaves other users of the GPU alone.
"""

import json
import sys

import torch

MIB = 2**20
SLACK = 128 * MIB


def load_a_larger_model(leaving: int) -> list[torch.Tensor]:
    weights = []
    while torch.cuda.mem_get_info()[0] > leaving + 448 * MIB:
        weights.append(torch.empty(448 * MIB, dtype=torch.uint8, device="cuda"))
    return weights


def fill_the_rest(is_whole_card: bool) -> torch.Tensor | None:
    free, total = torch.cuda.mem_get_info()
    if is_whole_card:
        return torch.empty(free - SLACK, dtype=torch.uint8, device="cuda")
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + SLACK) / total)
    return None


def main() -> None:
    unit, is_whole_card = sys.argv[1], "--whole-card" in sys.argv
    torch.ones(1, device="cuda").fill_(2).sum().item()
    _beside = load_a_larger_model(leaving=16384 * MIB) if is_whole_card else []
    layers = [
        torch.nn.TransformerEncoderLayer(2048, 16, 5632, device="cuda")
        for _ in range(48 if is_whole_card else 12)
    ]
    _rest = fill_the_rest(is_whole_card)
    free = torch.cuda.mem_get_info()[0]

    before = torch.cuda.memory_allocated()
    if unit == "layer":
        for layer in layers[::2]:
            layer.cpu()
    else:
        weights = [it for layer in layers for it in layer.parameters() if it.dim() > 1]
        for weight in weights[::2]:
            weight.data = weight.data.cpu()
    offloaded = before - torch.cuda.memory_allocated()

    room = torch.empty(offloaded, dtype=torch.uint8, device="cuda").fill_(7)
    report = {"free": free, "offloaded": offloaded, "last": room[-1].item()}
    print(json.dumps(report | {"backend": torch.cuda.get_allocator_backend()}))


main()
