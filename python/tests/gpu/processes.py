"""Python processes that a test starts, with or without snugmem."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

IS_BASELINE = os.environ.get("SNUGMEM_TEST_BASELINE") == "1"
BACKEND = "native" if IS_BASELINE else "snugmem"
RUN = () if IS_BASELINE else ("-m", "snugmem", "run")
"""Python's arguments for running a program on the allocator under test."""

TIMEOUT_SECONDS = 120


def script(name: str) -> str:
    return str(Path(__file__).parent / "scripts" / f"{name}.py")


class Child:
    """A running Python. Its output goes to files, so that nothing blocks on a pipe."""

    def __init__(self, arguments: tuple[str, ...], environment: dict[str, str], log: Path) -> None:
        self._stdout, self._stderr = log.with_suffix(".out"), log.with_suffix(".err")
        self._deadline = time.monotonic() + TIMEOUT_SECONDS
        with self._stdout.open("a") as stdout, self._stderr.open("a") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def stderr(self) -> str:
        return self._stderr.read_text(errors="replace")

    def wait_for_output(self) -> None:
        while not self._stdout.stat().st_size:
            assert self.process.poll() is None, self.stderr
            assert time.monotonic() < self._deadline, self.stderr
            time.sleep(0.05)

    def wait(self) -> int:
        return self.process.wait(max(self._deadline - time.monotonic(), 0))

    def reports(self, status: int = 0) -> list[dict[str, Any]]:
        """Wait for the exit, check its status, and return the JSON objects that were printed."""
        assert self.wait() == status, self.stderr
        lines = self._stdout.read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    def report(self, status: int = 0) -> dict[str, Any]:
        (only,) = self.reports(status)
        return only

    def stop(self) -> None:
        """End the process and its group, and pass its messages on for pytest to show."""
        # torchrun's ranks have groups of their own, and it needs time to end them.
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        sys.stderr.write(self.stderr)


class Launcher:
    """Starts children, which run side by side until the test waits for them."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._children: list[Child] = []

    def python(self, *arguments: str, **environment: str) -> Child:
        child = Child(arguments, environment, self._directory / f"child{len(self._children)}")
        self._children.append(child)
        return child

    def stop_all(self) -> None:
        for child in self._children:
            child.stop()
