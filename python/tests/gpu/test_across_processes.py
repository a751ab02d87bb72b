"""Several processes: ranks, shared tensors and loader workers."""

import os
import socket
from typing import Any

import pytest
import torch

from .processes import BACKEND, RUN, Child, Launcher, script
from .tensors import SIZES, filled, holds


def torchrun(launcher: Launcher, *program: str) -> Child:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    return launcher.python("-m", "torch.distributed.run", *options, *program)


def losses_by_rank(child: Child, backend: str) -> dict[int, Any]:
    reports = child.reports()
    assert [report["backend"] for report in reports] == [backend, backend]
    return {report["rank"]: report["losses"] for report in reports}


@pytest.mark.slow
@pytest.mark.snugmem_only
@pytest.mark.parametrize("job", ["two_ranks", "slow_optimizer"])
def test_ddp_and_fsdp_give_the_same_losses_as_without(launcher: Launcher, job: str) -> None:
    plain = torchrun(launcher, script(job))
    snug = torchrun(launcher, *RUN, script(job))
    expected = losses_by_rank(plain, "native")
    assert expected[0] != expected[1]
    assert losses_by_rank(snug, "snugmem") == expected


@pytest.mark.slow
def test_tensors_are_shared_with_a_spawned_process(launcher: Launcher) -> None:
    assert launcher.python(*RUN, script("share")).report() == {
        "backends": [BACKEND, BACKEND],
        "child received": [[1], [2], [3]],
        "parent sees the child's writes": [[11], [12], [13]],
        "around the view": [3],
        "child after the parent's free": [[11], [12], [13]],
        "parent received": [[7]],
        "bystanders": [[255]] * 3,
    }


@pytest.mark.slow
@pytest.mark.snugmem_only
def test_a_tensor_arrives_from_a_process_without_snugmem(launcher: Launcher) -> None:
    report = launcher.python(script("send_to_snugmem")).report()
    assert report == {"sender": "native", "receiver": ["snugmem", 2000]}


@pytest.mark.slow
@pytest.mark.snugmem_only
def test_the_nccl_allocator_hook_is_refused_by_name(launcher: Launcher) -> None:
    name = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
    child = launcher.python(*RUN, script("one_rank"), **{name: "1"})
    assert child.wait() > 0
    assert name in child.stderr


@pytest.mark.slow
def test_a_subprocess_inherits_the_allocator(launcher: Launcher) -> None:
    code = "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]], check=True)"
    report = launcher.python(*RUN, "-c", code, script("one_rank")).report()
    assert report == {"backend": BACKEND, "sum": 1024}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_loader_workers_fork_beside_live_tensors() -> None:
    tensors = [filled(size, 1) for size in SIZES]
    parent = os.getpid()

    def drop_inherited_tensors(_worker: int) -> None:
        # The garbage collector may do this in any worker, where CUDA cannot be used.
        assert os.getpid() != parent
        tensors.clear()

    samples = torch.arange(64 * 1024).reshape(64, 1024)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(samples),
        batch_size=8,
        num_workers=2,
        pin_memory=True,
        timeout=60,
        worker_init_fn=drop_inherited_tensors,
        multiprocessing_context="fork",
    )
    loaded = [batch.cuda(non_blocking=True) for (batch,) in loader]
    assert torch.equal(torch.cat(loaded).cpu(), samples)
    assert [holds(tensor, 1) for tensor in tensors] == [True] * len(SIZES)
