"""`torch.cuda.MemPool`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .tensors import GIB, LARGE, MIB, SIZES, Bystanders, covers, filled, holds, room_for


def test_a_pool_takes_only_its_own_thread_and_block() -> None:
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool), ThreadPoolExecutor(1) as thread:
        assert pool.use_count() == 2
        inside = [filled(size, 1) for size in SIZES]
        outside = [thread.submit(filled, LARGE, 2).result()]
    outside += [filled(size, 2) for size in SIZES]
    assert pool.use_count() == 1

    segments = pool.snapshot()
    assert {segment["segment_pool_id"] for segment in segments} == {pool.id}
    assert all(covers(segments, tensor) and holds(tensor, 1) for tensor in inside)
    assert all(not covers(segments, tensor) and holds(tensor, 2) for tensor in outside)
    del inside


def test_a_pool_reuses_its_memory_and_gives_it_back() -> None:
    before = torch.cuda.memory_reserved()
    pool = torch.cuda.MemPool()
    for value in range(4):
        with torch.cuda.use_mem_pool(pool):
            tensor = filled(4 * LARGE, value)
        assert holds(tensor, value)
        del tensor
    assert torch.cuda.max_memory_reserved() < before + 5 * LARGE
    del pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_a_tensor_outlives_its_pool() -> None:
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(LARGE, 1)
    del pool
    torch.cuda.empty_cache()
    assert Bystanders(LARGE).are_intact()
    assert holds(tensor, 1)


def test_a_pool_lends_its_memory_at_the_limit() -> None:
    pool = torch.cuda.MemPool(use_on_oom=True)
    with room_for(GIB):
        with torch.cuda.use_mem_pool(pool):
            filled(768 * MIB, 1)
        assert holds(filled(512 * MIB, 2), 2)


def test_a_graph_is_captured_into_a_pool() -> None:
    source = filled(LARGE, 1) + 1
    pool, graph = torch.cuda.MemPool(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=torch.cuda._POOL_HANDLE(pool.id)):
        result = source + 1 + 1
    torch.cuda.empty_cache()
    bystanders = Bystanders(LARGE)
    graph.replay()
    assert holds(result, 4)
    assert covers(pool.snapshot(), result)
    assert bystanders.are_intact()
    del graph, result


@pytest.mark.snugmem_only
def test_a_custom_allocator_is_refused_by_name() -> None:
    # Neither function is ever called, so any two will do.
    custom = torch.cuda.memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free")
    with pytest.raises(RuntimeError, match=r"MemPool.*allocator"):
        torch.cuda.MemPool(custom.allocator())
    assert holds(filled(LARGE, 1), 1)
