"""Installs snugmem in each Python that a job starts, then runs the `sitecustomize` that it hides.

This folder is first in the job's PYTHONPATH, so a Python of any age must be able to read this file.
"""

import os
import sys


def _install(package):  # type: (str) -> None
    """Loads the job's own copy of snugmem, which this Python may not have on its path."""
    import importlib
    import importlib.util

    try:
        if "snugmem" not in sys.modules:
            init_file = os.path.join(package, "__init__.py")
            spec = importlib.util.spec_from_file_location("snugmem", init_file)
            assert spec and spec.loader
            sys.modules["snugmem"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["snugmem"])
        importlib.import_module("snugmem._install").inherit()
    except Exception as error:
        # Python would print an exception and carry on without snugmem.
        sys.stderr.write("snugmem: error: " + str(error) + "\n")
        sys.stderr.flush()
        os._exit(1)


def _run_hidden():  # type: () -> None
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _main():  # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != folder]
    # The native module loads in no other Python.
    is_supported = sys.version_info >= (3, 10) and sys.implementation.name == "cpython"
    if is_supported and "t" not in getattr(sys, "abiflags", ""):
        _install(os.path.dirname(folder))
    _run_hidden()


_main()
