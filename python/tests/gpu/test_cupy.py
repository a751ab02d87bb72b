"""CuPy on the same pool as PyTorch."""

from typing import Any

import pytest
import torch

import snugmem

from .tensors import GIB, LARGE, MIB, SIZES, Bystanders, filled, holds, room_for, stall


@pytest.fixture
def cupy() -> Any:
    return pytest.importorskip("cupy")


@pytest.mark.snugmem_only
def test_what_one_library_frees_the_other_uses(cupy: Any) -> None:
    assert holds(filled(GIB, 0), 0)
    before = snugmem.stats()
    for value in range(1, 4):
        array = cupy.full(GIB, value, cupy.uint8)
        assert snugmem.stats().live_bytes == before.live_bytes + GIB
        assert holds(torch.from_dlpack(array), value)
        del array
        assert snugmem.stats().live_bytes == before.live_bytes
        assert holds(filled(GIB, value + 10), value + 10)
    assert snugmem.stats().peak_held_bytes == before.peak_held_bytes


def test_each_library_writes_to_the_memory_of_the_other(cupy: Any) -> None:
    tensor, array = filled(LARGE, 1), cupy.zeros(LARGE, cupy.uint8)
    cupy.from_dlpack(tensor).fill(2)
    view = torch.from_dlpack(array).fill_(3)
    assert holds(tensor, 2)
    assert (array.get() == 3).all()
    del array
    assert Bystanders(LARGE).are_intact()
    assert holds(view, 3)


def test_an_array_freed_on_a_busy_stream_is_kept_from_pytorch(cupy: Any) -> None:
    for value in range(1, 4):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            sources = [cupy.full(size, value, cupy.uint8) for size in SIZES]
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                stall()
            copies = [source.copy() for source in sources]
        del sources, stream
        bystanders = Bystanders(*SIZES)
        torch.cuda.synchronize()
        assert all((copy.get() == value).all() for copy in copies)
        assert bystanders.are_intact()
        del copies, bystanders
        torch.cuda.empty_cache()


@pytest.mark.snugmem_only
def test_cupy_gets_its_own_error_at_the_shared_limit(cupy: Any) -> None:
    with room_for(GIB):
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(2 * GIB, cupy.uint8)
        assert not cupy.zeros(LARGE, cupy.uint8).get().any()


@pytest.mark.parametrize("size", SIZES)
def test_an_array_stays_with_its_stream_while_another_reads_it(cupy: Any, size: int) -> None:
    maker, reader, third = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    for value in range(1, 6):
        cupy.get_default_memory_pool().free_all_blocks()
        with maker:
            source = cupy.full(size, value, cupy.uint8)
        copy = cupy.empty_like(source)
        torch.cuda.synchronize()
        with reader, torch.cuda.stream(torch.cuda.ExternalStream(reader.ptr)):
            stall()
            cupy.copyto(copy, source)
        del source
        with third:
            bystanders = [cupy.zeros(size, cupy.uint8) for _ in range(4)]
        torch.cuda.synchronize()
        assert (copy.get() == value).all()
        del copy, bystanders


def test_the_default_pool_counts_and_gives_back(cupy: Any) -> None:
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    used, total = pool.used_bytes(), pool.total_bytes()
    array = cupy.empty(GIB, cupy.uint8)
    assert pool.used_bytes() == used + GIB
    del array
    assert pool.used_bytes() == used
    assert pool.free_bytes() >= GIB
    pool.free_all_blocks()
    assert pool.total_bytes() <= total + 2 * MIB


@pytest.mark.snugmem_only
def test_giving_memory_back_breaks_no_capture(cupy: Any) -> None:
    source = cupy.ones(LARGE, cupy.uint8)
    assert (source + 1).get().all()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = source + 1
        reserved = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()
        with pytest.raises(RuntimeError, match="capture"):
            snugmem.sleep()
        graph = stream.end_capture()
        assert torch.cuda.memory_reserved() <= reserved
        source.fill(5)
        graph.launch()
        stream.synchronize()
    assert (result.get() == 6).all()


@pytest.mark.snugmem_only
def test_a_capture_ends_with_its_stream(cupy: Any) -> None:
    kept = cupy.ones(LARGE, cupy.uint8)
    torch.cuda.synchronize()
    cupy.cuda.Stream(non_blocking=True).begin_capture()
    snugmem.sleep()
    snugmem.wake()
    snugmem.trim_host()
    assert kept.get().all()
