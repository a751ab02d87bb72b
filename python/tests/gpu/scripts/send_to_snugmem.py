"""Sends a CUDA tensor from PyTorch's own allocator to a process that installs snugmem."""

import json
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing


def child(parent: Connection) -> None:
    import snugmem

    snugmem.install()
    total = (parent.recv() + 1).sum().item()
    parent.send([torch.cuda.get_allocator_backend(), total])


if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=child, args=(far_end,), daemon=True)
    process.start()
    far_end.close()
    tensor = torch.ones(1000, device="cuda")
    pipe.send(tensor)
    print(json.dumps({"sender": torch.cuda.get_allocator_backend(), "receiver": pipe.recv()}))
    process.join()
    raise SystemExit(process.exitcode)
