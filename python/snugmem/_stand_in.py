"""The stand-in for the driver, which a job has under `snugmem run -- PROGRAM`."""

import os

from snugmem import _native

# It lists the variables that `run` has set, each with its value.
_MARK = "_SNUGMEM_STAND_IN"


def is_on() -> bool:
    """Whether this process will find the stand-in if it loads the driver."""
    return _MARK in os.environ


def has_set(variable: str) -> bool:
    """Whether a variable's value is the one that `run` gave it, and not the user's."""
    return f"{variable}={os.environ.get(variable)}" in os.environ.get(_MARK, "").split()


def publish_pool() -> None:
    """Lets the stand-in and the shim, which link to no pool of this package's, find this one."""
    import ctypes

    ctypes.CDLL(_native.__file__, mode=ctypes.RTLD_GLOBAL)
