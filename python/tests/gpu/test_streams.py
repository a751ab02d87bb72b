"""Streams, threads and devices.

A kernel's first launch can wait for the whole device and so hide a race, hence the rounds.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import snugmem

from .tensors import (
    LARGE,
    SIZES,
    SMALL,
    Bystanders,
    batches,
    filled,
    holds,
    small_model,
    stall,
)

ROUNDS = range(1, 4)


def copy_late(source: torch.Tensor, stream: torch.cuda.Stream) -> torch.Tensor:
    """Copy on another stream, well after this call has returned."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        stall()
        copy = source.clone()
    source.record_stream(stream)
    return copy


@pytest.mark.parametrize("size", SIZES)
def test_a_block_freed_on_a_busy_stream_is_kept_from_others(size: int) -> None:
    side = torch.cuda.Stream()
    for value in ROUNDS:
        with torch.cuda.stream(side):
            source = filled(size, value)
            stall()
            copy = source.clone()
            source.zero_()
            del source
        bystanders = Bystanders(size)
        torch.cuda.synchronize()
        assert holds(copy, value)
        assert bystanders.are_intact()


@pytest.mark.parametrize("size", SIZES)
def test_a_block_stays_with_its_stream_while_another_reads_it_unannounced(size: int) -> None:
    maker, reader, third = (torch.cuda.Stream() for _ in range(3))
    for value in ROUNDS:
        torch.cuda.empty_cache()
        with torch.cuda.stream(maker):
            source = filled(size, value)
        copy = torch.empty_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(reader):
            stall()
            copy.copy_(source)
        del source
        with torch.cuda.stream(third):
            bystanders = Bystanders(size)
        maker.wait_stream(reader)
        torch.cuda.synchronize()
        assert holds(copy, value)
        assert bystanders.are_intact()
        del copy, bystanders


@pytest.mark.parametrize("size", SIZES)
def test_record_stream_delays_reuse(size: int) -> None:
    sides = [torch.cuda.Stream(), torch.cuda.Stream(priority=-1)]
    for value in ROUNDS:
        source = filled(size, value)
        source.record_stream(torch.cuda.current_stream())
        copies = [copy_late(source, side) for side in sides]
        del source
        bystanders = Bystanders(size)
        torch.cuda.synchronize()
        assert all(holds(copy, value) for copy in copies)
        assert bystanders.are_intact()


def test_empty_cache_spares_memory_that_kernels_still_use() -> None:
    side = torch.cuda.Stream()
    for value in ROUNDS:
        source = filled(LARGE, value)
        stall()
        copies = [source.clone(), copy_late(source, side)]
        del source
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        assert all(holds(copy, value) for copy in copies)


def test_a_larger_block_does_not_disturb_work_on_freed_ones() -> None:
    for value in ROUNDS:
        torch.cuda.empty_cache()
        sources = [filled(LARGE, value) for _ in range(6)]
        stall()
        copies = [source.clone() for source in sources[::2]]
        del sources[::2]
        larger = filled(2 * LARGE, 255)
        assert all(holds(tensor, value) for tensor in copies + sources)
        assert holds(larger, 255)


def test_an_external_stream_may_be_destroyed() -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    non_blocking = 1
    for value in ROUNDS:
        handle = ctypes.c_void_p()
        assert driver.cuStreamCreate(ctypes.byref(handle), non_blocking) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            sources = [filled(size, value) for size in SIZES]
            stall()
            copies = [source.clone() for source in sources]
            del sources
        assert driver.cuStreamDestroy_v2(handle) == 0
        bystanders = Bystanders(*SIZES)
        torch.cuda.synchronize()
        assert all(holds(copy, value) for copy in copies)
        del copies
        assert Bystanders(*SIZES).are_intact()
        torch.cuda.empty_cache()
        assert bystanders.are_intact()


@pytest.mark.snugmem_only
def test_memory_is_pending_while_a_recorded_stream_is_busy() -> None:
    side = torch.cuda.Stream()
    for value in ROUNDS:
        copy = copy_late(filled(LARGE, value), side)
        pending = snugmem.stats().pending_bytes
        assert pending >= LARGE or side.query()
        torch.cuda.synchronize()
        assert holds(copy, value)
        torch.cuda.empty_cache()
        assert snugmem.stats().pending_bytes == 0


@pytest.mark.snugmem_only
def test_streams_that_take_turns_share_memory() -> None:
    filled(4 * LARGE, 0)
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    for value in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert holds(filled(4 * LARGE, value), value)
    assert torch.cuda.max_memory_reserved() < reserved + LARGE


def test_threads_allocate_and_free_for_each_other() -> None:
    def produce(value: int) -> torch.Tensor:
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = filled(SMALL << value % 14, value)
            for _ in range(20):
                tensor = tensor + 1
            torch.cuda.current_stream().synchronize()
        return tensor

    before = torch.cuda.memory_allocated()
    with ThreadPoolExecutor(4) as threads:
        assert all(
            holds(tensor, value + 20)
            for value, tensor in enumerate(threads.map(produce, range(56)))
        )
    assert torch.cuda.memory_allocated() == before


def test_backward_passes_run_from_several_threads() -> None:
    model, inputs = small_model(), batches(8)
    torch.cuda.synchronize()

    def gradient(batch: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(torch.cuda.Stream()):
            batch = batch.clone().requires_grad_()
            return torch.autograd.grad(model(batch).square().sum(), batch)[0].cpu()

    model.requires_grad_(False)
    expected = [gradient(batch) for batch in inputs]
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(gradient, inputs)), expected)


def test_two_gpus_reach_each_other() -> None:
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs; the Rust tests cover several devices and peers on `sim`")
    before = [torch.cuda.memory_allocated(device) for device in (0, 1)]
    first = filled(LARGE, 1)
    second = first.to("cuda:1")
    for device in (0, 1):
        assert torch.cuda.memory_allocated(device) >= before[device] + LARGE
    # A strided copy is a kernel that reaches into the peer, here into pages mapped after the
    # first copy has turned peer access on.
    later = filled(2 * LARGE, 0)
    later[::2].copy_(second.add_(1))
    assert holds(later[::2], 2)
    assert holds(later[1::2], 0)
