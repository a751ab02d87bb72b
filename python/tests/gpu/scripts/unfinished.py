"""Exits with status 7, or waits for a signal, with live tensors, a graph and unfinished work."""

import json
import signal
import sys

import torch

live = torch.ones(2**24, device="cuda") + 1
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = live + 1
graph.replay()

side = torch.cuda.Stream()
pending = torch.ones(2**24, device="cuda")
with torch.cuda.stream(side):
    torch.cuda._sleep(500_000_000)
pending.record_stream(side)
live.record_stream(side)
del pending

report = {"backend": torch.cuda.get_allocator_backend(), "arguments": sys.argv[1:]}
print(json.dumps(report), flush=True)
if "--wait" in sys.argv:
    signal.pause()
sys.exit(7)
