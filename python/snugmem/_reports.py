"""Has the runtime finish the summary and the trace, however this process ends its work."""

import atexit
import os
import sys

from snugmem import _native


def finish_at_exit() -> None:
    """Call it once."""
    atexit.register(_native.finish)
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    _native.note_fork()
    # The workers of `multiprocessing` skip `atexit`, but run its own finalizers.
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(
            _after_fork, lambda _: util.Finalize(None, _native.finish, exitpriority=-100)
        )
