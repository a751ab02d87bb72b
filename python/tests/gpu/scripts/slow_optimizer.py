"""FSDP2 as one of two ranks that share a GPU, while another stream prefetches batches.

The gradients are made on one of FSDP's streams and read on the default one, with no
`record_stream`. They are freed while a slow optimizer has yet to read them.
"""

import json
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH = 2048

rank = int(os.environ["RANK"])
# NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(0)
dist.init_process_group("nccl")

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))).cuda()
mesh = init_device_mesh("cuda", (2,))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
prefetching = torch.cuda.Stream()


def prefetch(step: int) -> list[torch.Tensor]:
    """Enough batches, each of a gradient's size, to take whatever memory is free."""
    with torch.cuda.stream(prefetching):
        return [
            torch.full((WIDTH // 2, WIDTH), step + rank + 1.0, device="cuda") for _ in range(48)
        ]


losses, batches = [], prefetch(0)
for step in range(6):
    torch.cuda.synchronize()
    loss = model(batches[0]).square().mean()
    loss.backward()
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    optimizer.step()
    optimizer.zero_grad()
    batches += prefetch(step + 1)
    torch.cuda.synchronize()
    del batches[:48]
    losses.append(loss.item().hex())

report = {"rank": rank, "backend": torch.cuda.get_allocator_backend(), "losses": losses}
# One write, so that the ranks' lines do not mix.
os.write(1, f"{json.dumps(report)}\n".encode())
dist.destroy_process_group()
