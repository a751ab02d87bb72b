"""Statistics, the cache and the profiler."""

import re
from types import ModuleType

import pytest
import torch

import snugmem

from .tensors import GIB, LARGE, MIB, SIZES, filled, holds, statistic

both_interfaces = pytest.mark.parametrize(
    "api", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"]
)


@both_interfaces
def test_allocated_follows_tensors(api: ModuleType) -> None:
    for size in SIZES:
        before = api.memory_allocated()
        tensor = filled(size, 1)
        # PyTorch's allocator counts a remainder of up to 1 MiB as part of the block.
        assert size <= api.memory_allocated() - before <= size + MIB
        assert api.memory_reserved() >= api.memory_allocated()
        del tensor
        assert api.memory_allocated() == before


@both_interfaces
def test_peaks_stay_until_they_are_reset(api: ModuleType) -> None:
    allocated, reserved = api.memory_allocated(), api.memory_reserved()
    filled(GIB, 1)
    assert api.memory_reserved() >= allocated + GIB
    api.empty_cache()
    assert api.memory_reserved() <= reserved
    assert allocated + GIB <= api.max_memory_allocated() <= allocated + GIB + MIB
    assert api.max_memory_reserved() >= allocated + GIB

    api.reset_peak_memory_stats()
    assert api.max_memory_allocated() == allocated
    assert api.max_memory_reserved() == api.memory_reserved()


@both_interfaces
def test_totals_count_from_their_reset(api: ModuleType) -> None:
    filled(MIB, 1)
    api.reset_accumulated_memory_stats()
    kept = filled(1001, 1)
    filled(LARGE + 1, 1)
    stats = api.memory_stats()
    assert stats["allocation.all.allocated"] == 2
    assert stats["allocation.all.freed"] == 1
    assert stats["requested_bytes.all.allocated"] == 1001 + LARGE + 1
    assert stats["requested_bytes.all.freed"] == LARGE + 1
    assert stats["requested_bytes.small_pool.allocated"] == 1001
    assert stats["requested_bytes.large_pool.allocated"] == LARGE + 1
    assert holds(kept, 1)


def test_summary_shows_the_allocated_bytes() -> None:
    tensor = filled(GIB, 1)
    row = re.search(r"Allocated memory\s*\|\s*(\d+) MiB", torch.cuda.memory_summary())
    assert row is not None
    assert int(row[1]) == torch.cuda.memory_allocated() // MIB >= tensor.nbytes // MIB


def test_empty_cache_keeps_live_tensors() -> None:
    tensors = {value: filled(SIZES[value % 3] + value, value) for value in range(24)}
    for value in range(0, 24, 2):
        del tensors[value]
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
    assert all(holds(tensor, value) for value, tensor in tensors.items())


def test_an_empty_tensor_takes_no_memory() -> None:
    before = torch.cuda.memory_allocated()
    tensor = filled(0, 1)
    tensor.record_stream(torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == before
    assert holds(tensor.resize_(MIB).fill_(2), 2)


def test_raw_allocations_are_counted() -> None:
    before = statistic("requested_bytes.all.current")
    address = torch.cuda.caching_allocator_alloc(MIB + 1)
    assert address % 512 == 0
    assert statistic("requested_bytes.all.current") == before + MIB + 1
    torch.cuda.caching_allocator_delete(address)
    assert statistic("requested_bytes.all.current") == before


def test_the_profiler_sees_allocations_and_frees() -> None:
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tensor = torch.empty(LARGE, dtype=torch.uint8, device="cuda")
        del tensor
    usage = {event.key: event.self_device_memory_usage for event in profile.key_averages()}
    assert LARGE <= usage["aten::empty"] <= LARGE + MIB
    assert usage["[memory]"] == -usage["aten::empty"]


@pytest.mark.snugmem_only
def test_snugmem_stats_agree_with_pytorch() -> None:
    filled(1, 1)
    before = snugmem.stats()
    tensor = filled(GIB + 1, 1)
    during = snugmem.stats()
    assert during.live_bytes == before.live_bytes + GIB + 1
    assert during.held_bytes == torch.cuda.memory_reserved() >= during.live_bytes
    assert during.driver_ms > before.driver_ms

    del tensor
    torch.cuda.empty_cache()
    after = snugmem.stats(0)
    assert (after.live_bytes, after.pending_bytes) == (before.live_bytes, 0)
    assert after.held_bytes <= before.held_bytes
    assert after.peak_live_bytes == during.live_bytes
    assert after.peak_held_bytes >= during.held_bytes


@pytest.mark.snugmem_only
def test_holes_serve_a_larger_tensor() -> None:
    tensors = [filled(256 * MIB, value) for value in range(8)]
    reserved = torch.cuda.memory_reserved()
    del tensors[::2]
    torch.cuda.synchronize()
    larger = filled(768 * MIB, 9)
    assert torch.cuda.memory_reserved() == reserved
    assert holds(larger, 9)
    assert all(holds(tensor, 2 * index + 1) for index, tensor in enumerate(tensors))
