"""Sends CUDA tensors to a spawned process and back, and reports what each side sees in them."""

import json
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing

SIZES = (1000, 200 * 2**20 + 1, 50 * 2**20)
MARGIN = 12345


def filled(size: int, value: int) -> torch.Tensor:
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def values(tensors: list[torch.Tensor]) -> list[list[int]]:
    """The least and the greatest value in each tensor: one number, if they are all the same."""
    return [sorted({int(tensor.min()), int(tensor.max())}) for tensor in tensors]


def child(parent: Connection) -> None:
    tensors = parent.recv()
    received = values(tensors)
    for index in range(len(tensors)):
        tensors[index] += 10
    torch.cuda.synchronize()
    parent.send((torch.cuda.get_allocator_backend(), received))

    parent.recv()
    parent.send(values(tensors))
    del tensors
    own = filled(SIZES[-1], 7)
    parent.send([own])
    # A sender must outlive the use of its tensors.
    parent.recv()


def main() -> None:
    context = torch.multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=child, args=(far_end,), daemon=True)
    process.start()
    far_end.close()

    # With these in front, the shared blocks do not begin where their pages do.
    bystanders = [filled(size, 255) for size in (1000, 3 * 2**20)]
    small, large, whole = (filled(size, value) for value, size in enumerate(SIZES, 1))
    tensors = [small, large, whole[MARGIN:-MARGIN]]
    pipe.send(tensors)
    backend, received = pipe.recv()
    report = {
        "backends": [torch.cuda.get_allocator_backend(), backend],
        "child received": received,
        "parent sees the child's writes": values(tensors),
        "around the view": values([torch.cat([whole[:MARGIN], whole[-MARGIN:]])])[0],
    }

    del small, large, whole, tensors
    torch.cuda.empty_cache()
    bystanders.append(filled(sum(SIZES), 255))
    for size in SIZES:
        filled(size, 255)
    torch.cuda.synchronize()
    pipe.send("freed")
    report["child after the parent's free"] = pipe.recv()
    report["parent received"] = values(pipe.recv())
    pipe.send("done")
    process.join()
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    report["bystanders"] = values(bystanders)
    print(json.dumps(report))
    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
