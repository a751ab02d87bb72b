"""Finds a package without importing it, and acts right after the user's own import."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[ModuleType], None]


def locate(name: str) -> str | None:
    """The `__init__.py` that `import name` runs. A bare folder of that name does not count."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None


def when_imported(name: str, action: _Action, before: _Action | None = None) -> None:
    """Calls `action` with the package: now if it is imported, else at the end of its import.

    In that case `before` gets it at the start, when it is still empty.
    """
    if module := sys.modules.get(name):
        if locate(name):
            action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, before, action))


class _Finder:
    """Lets the finders behind it find one package, and wraps the loader that they choose."""

    def __init__(self, name: str, before: _Action | None, action: _Action) -> None:
        self._name = name
        self._actions = (before, action)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.origin and spec.loader:
                    spec.loader = _Loader(spec, *self._actions)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a loader until the package runs, so that the package never sees it."""

    def __init__(self, spec: ModuleSpec, before: _Action | None, action: _Action) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._before = before
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        if self._before:
            self._before(module)
        self._loader.exec_module(module)
        self._action(module)
