"""Running out of memory, under a limit so that other users of the GPU are not disturbed."""

from pathlib import Path

import pytest
import torch

from .processes import RUN, Launcher, script
from .tensors import GIB, LARGE, MIB, filled, holds, room_for, stall, statistic


def test_the_job_goes_on_after_the_error() -> None:
    errors = statistic("num_ooms")
    with room_for(GIB):
        kept = filled(512 * MIB, 1)
        allocated = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
            filled(GIB, 2)
        assert torch.cuda.memory_allocated() == allocated
        assert statistic("num_ooms") == errors + 1
        assert holds(filled(256 * MIB, 3), 3)
    assert holds(filled(GIB, 4), 4)
    assert holds(kept, 1)


def test_the_fraction_limits_what_is_reserved() -> None:
    total = torch.cuda.mem_get_info()[1]
    tensors: list[torch.Tensor] = []
    with room_for(GIB) as limit:
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(limit / total)
        with pytest.raises(torch.OutOfMemoryError):
            tensors.extend(filled(LARGE, 1) for _ in range(16))
        assert torch.cuda.max_memory_reserved() <= limit
    assert len(tensors) >= GIB // LARGE - 1


def test_pending_memory_is_waited_for_at_the_limit() -> None:
    side = torch.cuda.Stream()
    with room_for(GIB):
        for value in range(3):
            source = filled(768 * MIB, value)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                stall()
                sample = source[::4096].clone()
            source.record_stream(side)
            del source
            filled(768 * MIB, 255)
            side.synchronize()
            assert holds(sample, value)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["tensor", "layer"])
def test_offloading_every_other_one_makes_room(launcher: Launcher, unit: str) -> None:
    report = launcher.python(*RUN, script("offload"), unit).report()
    assert report["offloaded"] > 900 * MIB
    assert report["last"] == 7


@pytest.mark.slow
def test_accelerate_finds_a_batch_size() -> None:
    memory = pytest.importorskip("accelerate.utils.memory")
    tried = []

    def step(batch_size: int) -> torch.Tensor:
        tried.append(batch_size)
        return filled(batch_size * 384 * MIB, batch_size)

    with room_for(GIB):
        batch = memory.find_executable_batch_size(step, starting_batch_size=5)()
    assert tried[0] == 5
    assert holds(batch, 2)


@pytest.mark.slow
def test_lightning_finds_a_batch_size(tmp_path: Path) -> None:
    pytest.importorskip("pytorch_lightning")
    from pytorch_lightning import LightningModule, Trainer
    from pytorch_lightning.plugins.environments import LightningEnvironment
    from pytorch_lightning.tuner.tuning import Tuner

    class Hungry(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.batch_size = 2
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            return (self.weight * filled(len(batch) * LARGE, 1)[0].item()).sum()

        def train_dataloader(self) -> object:
            samples = torch.utils.data.TensorDataset(torch.zeros(256))
            return torch.utils.data.DataLoader(samples, self.batch_size, collate_fn=torch.tensor)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = Trainer(
        accelerator="cuda",
        devices=1,
        # Spares the search for a cluster, which starts MPI where that is installed.
        plugins=[LightningEnvironment()],
        default_root_dir=tmp_path,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with room_for(GIB):
        found = Tuner(trainer).scale_batch_size(Hungry(), mode="power", max_trials=6)
    assert found == 8
