"""Reports whether 1/64 and 1/16 of the GPU can be allocated, and uses pinned memory."""

import json

import torch


def fits(size: int) -> bool:
    try:
        torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return False
    return True


total = torch.cuda.mem_get_info()[1]
report = {
    "backend": torch.cuda.get_allocator_backend(),
    "fits": [fits(total // 64), fits(total // 16)],
    "sum": torch.ones(1024).pin_memory().cuda().sum().item(),
}
print(json.dumps(report))
