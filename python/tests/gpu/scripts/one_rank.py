"""One NCCL collective, in a group of one."""

import json
import os

import torch
import torch.distributed as dist

os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
ones = torch.ones(1024, device="cuda")
dist.all_reduce(ones)
print(json.dumps({"backend": torch.cuda.get_allocator_backend(), "sum": ones.sum().item()}))
dist.destroy_process_group()
