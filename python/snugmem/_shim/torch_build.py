"""What a PyTorch installation is, read without importing it."""

import re
from pathlib import Path
from typing import NamedTuple

from snugmem._messages import InstallError


class TorchBuild(NamedTuple):
    """The folder of a `torch` package, and the facts in its `version.py`."""

    folder: Path
    version: str
    commit: str | None
    cuda: str | None
    hip: str | None

    @classmethod
    def read(cls, folder: Path) -> "TorchBuild":
        """Reads the package in `folder`."""
        try:
            text = (folder / "version.py").read_text(errors="replace")
        except OSError:
            text = ""
        facts = dict(re.findall(r"""^(\w+)(?::[^=\n]*)? *= *['"](.*)['"]""", text, re.MULTILINE))
        if "__version__" not in facts:
            raise InstallError(
                f"`import torch` finds no PyTorch version in {folder}: "
                "rename any torch.py or torch folder of your own, or install PyTorch again"
            )
        version = facts["__version__"]
        return cls(folder, version, facts.get("git_version"), facts.get("cuda"), facts.get("hip"))

    @property
    def predates_shim(self) -> bool:
        """Whether it is a CUDA build from before 2.11, whose allocator the shim cannot replace."""
        series = [int(number) for number in re.findall(r"\d+", self.version)[:2]]
        return bool(self.cuda) and not self.hip and series < [2, 11]

    @property
    def release(self) -> str:
        """The version without its CUDA flavour: 2.11.0 for 2.11.0+cu130."""
        return self.version.partition("+")[0]
