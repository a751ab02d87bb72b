"""Two jobs that leave most of their memory alone for most of a step. Importing registers them."""

import importlib
from collections.abc import Iterator
from typing import Any

import torch

workloads: Any = importlib.import_module("workloads")


def diffusion_sample() -> Iterator[None]:
    """Twelve denoising steps through a transformer with 6.75 GiB of weights."""
    torch.backends.mha.set_fastpath_enabled(False)
    width, kind = 3072, {"device": "cuda", "dtype": torch.bfloat16}
    model = torch.nn.Sequential()
    for _ in range(32):
        model.append(
            torch.nn.TransformerEncoderLayer(
                width, 24, 4 * width, dropout=0, batch_first=True, norm_first=True, **kind
            )
        )
    model.eval()
    latent = torch.randn(2, 4096, width, **kind)
    yield
    for _ in range(12):
        # With frozen weights in place of this, PyTorch chooses far slower kernels.
        with torch.no_grad():
            latent = latent - model(latent) * 0.01
        yield


def llama_accumulate() -> Iterator[None]:
    """Training that accumulates the gradients of eight batches for each step."""
    model = workloads.llama(12)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    yield
    for batch in range(1, 49):
        with torch.autocast("cuda", torch.bfloat16):
            loss = workloads.language_loss(model, workloads.tokens(2, 2048))
        loss.backward()
        if batch % 8 == 0:
            optimizer.step()
            optimizer.zero_grad()
            yield


workloads.job(diffusion_sample)
workloads.job(llama_accumulate)
