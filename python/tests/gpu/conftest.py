"""Installs snugmem in the test process, and starts each test from an emptied cache.

    pytest python/tests/gpu -n 6 --maxschedchunk 1

Without a GPU the tests skip, unless SNUGMEM_REQUIRE names `cuda`. With SNUGMEM_TEST_BASELINE=1
they run on PyTorch's own allocator: a test that fails there too is a wrong test.
"""

import gc
import importlib.util
import os
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from unittest import mock

import pytest

from .processes import BACKEND, IS_BASELINE, TIMEOUT_SECONDS, Launcher


def what_is_missing() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    # Unlike `is_available`, this does not start the CUDA driver.
    return None if torch.cuda.device_count() else "PyTorch finds no GPU"


def install() -> None:
    import torch

    if not IS_BASELINE:
        import snugmem

        # Children inherit snugmem through the environment. Here each test chooses for its own.
        with mock.patch.dict(os.environ):
            snugmem.install()
    assert torch.cuda.get_allocator_backend() == BACKEND


class GpuModule(pytest.Module):
    """A test module that is imported only where it can run, and after snugmem is installed."""

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        if missing := what_is_missing():
            if "cuda" in os.environ.get("SNUGMEM_REQUIRE", "").replace(" ", "").split(","):
                pytest.fail(f"SNUGMEM_REQUIRE names cuda, but {missing}", pytrace=False)
            pytest.skip(f"needs a GPU: {missing}")
        install()
        # A signal cannot interrupt a call that hangs in the driver.
        self.add_marker(pytest.mark.timeout(TIMEOUT_SECONDS + 30, method="thread"))
        return super().collect()


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module:
    return GpuModule.from_parent(parent, path=module_path)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: starts Python, or compiles")
    config.addinivalue_line("markers", "snugmem_only: has no meaning on PyTorch's own allocator")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Start slow tests first. A worker takes two tests at once, so pair each with a quick one."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    quick = [item for item in items if not item.get_closest_marker("slow")]
    items[:] = [item for pair in zip_longest(slow, quick) for item in pair if item]


def pytest_runtest_setup(item: pytest.Item) -> None:
    if IS_BASELINE and item.get_closest_marker("snugmem_only"):
        pytest.skip("has no meaning on PyTorch's own allocator")


@pytest.fixture(autouse=True)
def emptied_cache() -> Iterator[None]:
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    yield
    # A kernel's fault then fails the test that launched it.
    torch.cuda.synchronize()


@pytest.fixture
def launcher(tmp_path: Path) -> Iterator[Launcher]:
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.stop_all()
