"""Forks after `install()`, as a notebook's launcher does, and then uses CUDA on both sides."""

import json
import multiprocessing

import torch

import snugmem


def use_cuda() -> None:
    ones = torch.ones(1024, device="cuda")
    live = snugmem.stats().live_bytes
    report = {"backend": torch.cuda.get_allocator_backend(), "sum": ones.sum().item(), "live": live}
    print(json.dumps(report), flush=True)


snugmem.install()
child = multiprocessing.get_context("fork").Process(target=use_cuda)
child.start()
child.join()
use_cuda()
raise SystemExit(child.exitcode)
