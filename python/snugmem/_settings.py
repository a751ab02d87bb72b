"""The settings. Each has one name: `page_size`, `--page-size` and `SNUGMEM_PAGE_SIZE`."""

import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from snugmem import _native

_GRANULARITY = 2 << 20
_LARGEST_PAGE = 1 << 40
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_PERIOD = 10**9

_T = TypeVar("_T")


class Settings(NamedTuple):
    """Settings that have been checked."""

    limit: int | None = None
    page_size: int | None = None
    spill: int | None = None
    headroom: int | None = None
    release_after: float | None = None
    summary: bool = False
    trace: str | None = None

    def export(self) -> None:
        """Puts the settings in the environment, where child processes find them."""
        for name, value in self._asdict().items():
            if value is not None and value is not False:
                os.environ[variable(name)] = "1" if value is True else str(value)
            else:
                os.environ.pop(variable(name), None)


def variable(name: str) -> str:
    """A setting's name in the environment."""
    return f"SNUGMEM_{name.upper()}"


def option(name: str) -> str:
    """A setting's name on the command line."""
    return f"--{name.replace('_', '-')}"


def resolve(given: Mapping[str, object], spell: Callable[[str], str] = str) -> Settings:
    """Checks the settings that are `given`, and takes the rest from the environment.

    A `ValueError` names a bad setting as the user wrote it, which `spell` gives.
    """

    def read(name: str, parse: Callable[[object], _T]) -> _T | None:
        value, source = given.get(name), spell(name)
        if value is None:
            value, source = os.environ.get(variable(name)) or None, variable(name)
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise ValueError(f"invalid value {value!r} for {source}: {error}") from None

    return Settings(
        limit=read("limit", _limit),
        page_size=read("page_size", _page_size),
        spill=read("spill", _spill),
        headroom=read("headroom", _size),
        release_after=read("release_after", _period),
        summary=read("summary", _switch) or False,
        trace=read("trace", _file),
    )


def _size(value: object) -> int:
    return _native.parse_size(str(value))


def _limit(value: object) -> int:
    if (size := _size(value)) < _GRANULARITY:
        raise ValueError("expected 2MiB or more: is the unit missing?")
    return size


def _spill(value: object) -> int:
    return _size(value) and _limit(value)


def _period(value: object) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) *([a-z]*)", str(value).strip().lower())
    seconds = float(match[1]) * _SECONDS.get(match[2], 0) if match else 0
    if not _SECONDS["ms"] <= seconds <= _LONGEST_PERIOD:
        raise ValueError("expected a time of 1ms or more, such as 30s, 5m or a count of seconds")
    return seconds


def _page_size(value: object) -> int:
    size = _size(value)
    if size % _GRANULARITY or not 0 < size <= _LARGEST_PAGE:
        raise ValueError("expected a multiple of 2MiB, from 2MiB to 1TiB")
    return size


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word in ("0", "false", "no", "off"):
        return False
    raise ValueError("expected 1 or 0, or true or false")


def _file(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("expected the name of a file")
    # The job and its children may change folder.
    path = os.path.abspath(os.path.expanduser(value))
    if os.path.isdir(path):
        raise ValueError("it is a folder")
    if not os.path.isdir(folder := os.path.dirname(path)):
        raise ValueError(f"there is no folder {folder}")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise ValueError("it cannot be written")
    return path
