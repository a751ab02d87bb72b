"""CUDA graphs, which write to the addresses that they captured at every replay."""

import pytest
import torch

from .tensors import LARGE, SIZES, Bystanders, batches, filled, holds, small_model, stall


def add_three(tensor: torch.Tensor) -> torch.Tensor:
    """Leaves two freed blocks behind."""
    return tensor + 1 + 1 + 1


@pytest.mark.parametrize("size", SIZES)
def test_graphs_that_share_a_pool_replay_after_other_allocations(size: int) -> None:
    source = filled(size, 0)
    add_three(source)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        middle = add_three(source)
    with torch.cuda.graph(second, pool=first.pool()):
        result = add_three(middle)

    for value in range(3):
        torch.cuda.empty_cache()
        bystanders = Bystanders(size, 2 * size)
        source.fill_(value)
        first.replay()
        second.replay()
        assert holds(middle, value + 3)
        assert holds(result, value + 6)
        assert bystanders.are_intact()
        del bystanders


def test_a_shared_pool_is_reused_and_ends_with_its_last_graph() -> None:
    source = filled(4 * LARGE, 0)
    source.copy_(source + 1)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    pool = torch.cuda.graph_pool_handle()
    graphs = [torch.cuda.CUDAGraph() for _ in range(3)]
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            source.copy_(source + 1)
    assert torch.cuda.memory_reserved() < before + source.nbytes + LARGE

    del graphs, pool
    torch.cuda.empty_cache()
    bystanders = Bystanders(LARGE)
    graph.replay()
    assert holds(source, 2)
    assert bystanders.are_intact()

    del graph, bystanders
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + LARGE


def test_an_output_outlives_its_graph() -> None:
    source = filled(LARGE, 1)
    add_three(source)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = add_three(source)
    graph.replay()
    torch.cuda.synchronize()
    del graph
    torch.cuda.empty_cache()
    assert Bystanders(LARGE).are_intact()
    assert holds(result, 4)


@pytest.mark.parametrize("size", SIZES)
def test_a_capture_forks_a_stream(size: int) -> None:
    source, side = filled(size, 0), torch.cuda.Stream()

    def forked() -> torch.Tensor:
        main = torch.cuda.current_stream()
        recorded = source + 1
        side.wait_stream(main)
        with torch.cuda.stream(side):
            own = recorded + 1
            stall()
            late = recorded + own
        recorded.record_stream(side)
        # The branches run side by side in a replay, so the next blocks must be neither of these.
        del recorded, own
        tens, twenties = filled(size, 10), filled(size, 20)
        main.wait_stream(side)
        return late + tens + twenties

    assert holds(forked(), 33)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = forked()
    for value in range(3):
        torch.cuda.empty_cache()
        bystanders = Bystanders(size)
        source.fill_(value)
        graph.replay()
        assert holds(result, 2 * value + 33)
        assert bystanders.are_intact()


def test_older_tensors_may_be_freed_during_a_capture() -> None:
    source, plain, recorded = (filled(LARGE, 1) for _ in range(3))
    recorded.record_stream(torch.cuda.Stream())
    add_three(source)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del plain, recorded
        result = add_three(source)
    bystanders = Bystanders(LARGE)
    graph.replay()
    assert holds(result, 4)
    assert bystanders.are_intact()


def test_a_captured_training_step_matches_an_eager_one() -> None:
    def step(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = (model(batch) - batch).square().mean()
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.detach().sub_(gradient, alpha=0.05)
        return loss.detach()

    eager, captured, inputs = small_model(), small_model(), batches(5)
    expected = [step(eager, batch).item() for batch in inputs]

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        static = inputs[0].clone()
        losses = [step(captured, static).item()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        loss = step(captured, static)
    for batch in inputs[1:]:
        torch.cuda.empty_cache()
        bystanders = Bystanders(*SIZES)
        static.copy_(batch)
        graph.replay()
        losses.append(loss.item())
        assert bystanders.are_intact()
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.snugmem_only
def test_a_capture_reuses_what_it_shared_with_a_stream_that_it_has_joined() -> None:
    source, side, graph = filled(LARGE, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    before = torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):
        for _ in range(20):
            shared = source + 1
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                source.copy_(shared)
            shared.record_stream(side)
            del shared
            torch.cuda.current_stream().wait_stream(side)
    assert torch.cuda.memory_reserved() < before + 4 * LARGE
    graph.replay()
    assert holds(source, 21)
