"""Calls `install()` too late, and goes on without snugmem."""

import json

import torch

import snugmem

ones = torch.ones(1024, device="cuda")
try:
    snugmem.install()
except snugmem.InstallError as error:
    backend = torch.cuda.get_allocator_backend()
    print(json.dumps({"message": str(error), "backend": backend, "sum": (ones + 1).sum().item()}))
else:
    raise SystemExit("install() raised no error")
