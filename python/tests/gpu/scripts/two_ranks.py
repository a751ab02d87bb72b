"""Training under DDP and then FSDP, as one of two NCCL ranks that share a GPU."""

import json
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank = int(os.environ["RANK"])
# NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def layers() -> torch.nn.Sequential:
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3))).cuda()


def sharded(model: torch.nn.Sequential) -> torch.nn.Module:
    mesh = init_device_mesh("cuda", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: torch.nn.Module) -> list[str]:
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    losses = []
    for step in range(5):
        loss = model(torch.randn(256 * (1 + step % 3), 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item().hex() for loss in losses]


torch.cuda.set_device(0)
dist.init_process_group("nccl")
report = {
    "rank": rank,
    "backend": torch.cuda.get_allocator_backend(),
    "losses": {
        "ddp": train(torch.nn.parallel.DistributedDataParallel(layers())),
        "fsdp": train(sharded(layers())),
    },
}
# One write, so that the ranks' lines do not mix.
os.write(1, f"{json.dumps(report)}\n".encode())
dist.destroy_process_group()
