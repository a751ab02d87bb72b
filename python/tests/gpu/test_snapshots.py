"""Memory history and snapshots, as PyTorch's own viewer reads them."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.cuda import _memory_viz

from .tensors import GIB, LARGE, SIZES, filled, room_for


@pytest.fixture(autouse=True)
def history() -> Iterator[None]:
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    yield
    torch.cuda.memory._record_memory_history(None)


def make_weights() -> list[torch.Tensor]:
    return [filled(size + 1, 1) for size in SIZES]


def functions(entry: dict[str, Any]) -> set[str]:
    return {frame["name"] for frame in entry["frames"]}


def blocks(snapshot: dict[str, Any]) -> dict[int, dict[str, Any]]:
    return {block["address"]: block for each in snapshot["segments"] for block in each["blocks"]}


def test_segments_add_up_to_what_is_reserved() -> None:
    tensors = make_weights() + make_weights() + make_weights()
    del tensors[::2]
    tensors.append(filled(2 * LARGE, 1))
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors += make_weights()
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == 0]

    assert sum(each["total_size"] for each in segments) == torch.cuda.memory_reserved()
    assert sum(each["allocated_size"] for each in segments) == torch.cuda.memory_allocated()
    end = 0
    for segment in sorted(segments, key=lambda each: each["address"]):
        assert segment["address"] >= end
        end = segment["address"]
        for block in segment["blocks"]:
            assert block["address"] == end
            end += block["size"]
        assert end == segment["address"] + segment["total_size"]


def test_live_blocks_have_their_sizes_and_stacks() -> None:
    tensors = make_weights()
    by_address = blocks(torch.cuda.memory._snapshot())
    for tensor in tensors:
        block = by_address[tensor.data_ptr()]
        assert block["state"] == "active_allocated"
        assert block["size"] >= block["requested_size"] == tensor.nbytes
        assert "make_weights" in functions(block)


def test_history_follows_a_block_from_its_allocation_to_its_free() -> None:
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor = make_weights().pop()
    address, size = tensor.data_ptr(), tensor.nbytes
    del tensor
    torch.cuda.empty_cache()
    events = torch.cuda.memory._snapshot()["device_traces"][0]

    its = [
        event
        for event in events
        if event.get("addr") == address and not event["action"].startswith("segment")
    ]
    assert [event["action"] for event in its] == ["alloc", "free_requested", "free_completed"]
    assert {(event["size"], event["stream"]) for event in its} == {(size, side.cuda_stream)}
    assert "make_weights" in functions(its[0])
    actions = {event["action"] for event in events}
    assert actions & {"segment_alloc", "segment_map"}
    assert actions & {"segment_free", "segment_unmap"}


def test_history_keeps_the_newest_entries() -> None:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=10, clear_history=True)
    for size in range(1, 41):
        filled(size, 1)
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    sizes = [event["size"] for event in events if event["action"] == "alloc"]
    assert len(events) == 10
    assert sizes[-2:] == [39, 40]


def test_the_viewer_reads_a_dump(tmp_path: Path) -> None:
    tensors = make_weights() + make_weights()
    del tensors[::2]
    with room_for(LARGE), pytest.raises(torch.OutOfMemoryError):
        filled(GIB, 1)
    path = tmp_path / "snapshot.pickle"
    torch.cuda.memory._dump_snapshot(str(path))
    snapshot = pickle.loads(path.read_bytes())

    reserved = _memory_viz.Bytes(torch.cuda.memory_reserved())
    assert f"total_reserved: {reserved}" in _memory_viz.segsum(snapshot)
    assert "raise OutOfMemoryError # 1.0GiB requested" in _memory_viz.trace(snapshot)
    # The default formatter downloads a script; `str` gives that script's input.
    for view in (_memory_viz.memory, _memory_viz.segments):
        assert ":make_weights" in view(snapshot, format_flamegraph=str)
