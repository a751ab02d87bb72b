"""`torch.compile` and cuDNN's search, which both ask more of an allocator than memory."""

from collections.abc import Callable, Iterator

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config, cudagraph_trees

from .tensors import SIZES, Bystanders, batches, small_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler() -> Iterator[None]:
    counters.clear()
    # Starting a pool of compilers takes longer than these few kernels do.
    with config.patch(compile_threads=1):
        yield
    torch.compiler.reset()


def graph_trees() -> cudagraph_trees.CUDAGraphTreeManager:
    manager = cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert manager is not None
    assert counters["inductor"]["cudagraph_skips"] == 0
    return manager


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = (model(batch) - batch).square().mean()
    return loss


def train(
    forward: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor], inputs: list[torch.Tensor]
) -> list[float]:
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for batch in inputs:
        torch.cuda.empty_cache()
        bystanders = Bystanders(*SIZES)
        torch.compiler.cudagraph_mark_step_begin()
        loss = forward(model, batch)
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert bystanders.are_intact()
        del loss, bystanders
    return losses


def test_compiled_training_matches_eager() -> None:
    inputs = batches(4)
    losses = train(torch.compile(loss_of, fullgraph=True), inputs)
    assert losses == pytest.approx(train(loss_of, inputs), rel=1e-3)
    assert counters["stats"]["unique_graphs"] >= 1


def test_reduce_overhead_trains_on_recorded_graphs() -> None:
    inputs = batches(6)
    losses = train(torch.compile(loss_of, fullgraph=True, mode="reduce-overhead"), inputs)
    assert losses == pytest.approx(train(loss_of, inputs), rel=1e-3)
    # The forward graph is a root, and the backward graph is its child.
    assert any(root.num_descendants() >= 1 for root in graph_trees().get_roots())


def branching(tensor: torch.Tensor) -> torch.Tensor:
    """The trunk's results stay live in the graphs' pool while a branch is recorded."""
    trunk, wave = tensor * 2, tensor.sin()
    if trunk.sum() > 0:
        return trunk + wave
    wider = torch.cat([trunk, wave]).cos()
    torch._dynamo.graph_break()
    return wider[: len(trunk)] * wider[len(trunk) :] - trunk


def test_reduce_overhead_records_a_branching_tree() -> None:
    compiled = torch.compile(branching, mode="reduce-overhead", dynamic=False)
    for sign in (1, 1, 1, -1, -1, -1, 1, -1, 1, -1):
        torch.cuda.empty_cache()
        bystanders = Bystanders(*SIZES)
        tensor = torch.rand(2**23, device="cuda") * sign
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(compiled(tensor), branching(tensor), rtol=1e-4, atol=1e-4)
        assert bystanders.are_intact()
        del bystanders

    manager = graph_trees()
    assert sum(1 + root.num_descendants() for root in manager.get_roots()) >= 4
    # The second branch began after a replay, from the pool's state at the end of the trunk.
    assert manager.debug_checkpointing_counter >= 1


def test_cudnn_benchmark_finds_a_convolution(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    images, weights = torch.randn(8, 16, 48, 48), torch.randn(32, 16, 3, 3)

    def results(device: str) -> list[torch.Tensor]:
        inputs = [tensor.detach().to(device).requires_grad_() for tensor in (images, weights)]
        output = torch.nn.functional.conv2d(inputs[0], inputs[1], padding=1)
        gradients = torch.autograd.grad(output.square().sum(), inputs)
        return [tensor.detach().cpu() for tensor in (output, *gradients)]

    for actual, expected in zip(results("cuda"), results("cpu"), strict=True):
        # cuDNN may compute in TF32.
        assert (actual - expected).norm() < 0.01 * expected.norm()
