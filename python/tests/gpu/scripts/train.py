"""A seeded, deterministic training run, with batches of varying length."""

import hashlib
import json
import os
import random

import torch
from torch import nn

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
random.seed(0)
torch.manual_seed(0)

WORDS, WIDTH = 4096, 256
model = nn.Sequential(
    nn.Embedding(WORDS, WIDTH),
    *(nn.TransformerEncoderLayer(WIDTH, 4, batch_first=True) for _ in range(2)),
    nn.Linear(WIDTH, WORDS),
).cuda()
optimizer = torch.optim.AdamW(model.parameters())

losses = []
for step in range(20):
    words = torch.randint(WORDS, (16, random.randint(32, 512)), device="cuda")
    loss = nn.functional.cross_entropy(model(words).flatten(0, 1), words.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
    if step == 10:
        torch.cuda.empty_cache()

weights = hashlib.sha256()
for weight in model.parameters():
    weights.update(weight.detach().cpu().numpy().tobytes())
report = {
    "backend": torch.cuda.get_allocator_backend(),
    "losses": [loss.item().hex() for loss in losses],
    "weights": weights.hexdigest(),
    "requested peak": torch.cuda.memory_stats()["requested_bytes.all.peak"],
}
print(json.dumps(report))
