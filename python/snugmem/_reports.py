"""The summary and the trace: which process writes what, and finishing both at exit."""

import atexit
import os
import sys

from snugmem import _native
from snugmem._messages import InstallError, say
from snugmem._settings import Settings, variable

# The id of the process that the user started, as opposed to its children.
_ROOT = "_SNUGMEM_ROOT"

# What is still to be reported at exit.
_wanted = Settings()
_has_hooks = False
_forked_with_cuda = False


def claim(settings: Settings) -> None:
    """Marks this process as the job's root, unless it carries on its parent's job."""
    names_new_trace = settings.trace not in (None, os.environ.get(variable("trace")))
    if _ROOT not in os.environ or names_new_trace:
        os.environ[_ROOT] = str(os.getpid())


def start(settings: Settings) -> None:
    """Starts the trace, and arranges for the summary."""
    global _has_hooks, _wanted
    claim(settings)
    if settings.trace and settings.trace != _wanted.trace:
        _start_trace(settings.trace)
    _wanted = settings
    if (settings.trace or settings.summary) and not _has_hooks:
        atexit.register(_finish)
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
        _has_hooks = True


def _is_root() -> bool:
    return os.environ.get(_ROOT) == str(os.getpid())


def _labels() -> list[str]:
    """What tells this process from the job's others."""
    rank = os.environ.get("RANK", "")
    labels = [f"rank{rank}"] if rank.isdigit() else []
    return labels if _is_root() else [*labels, f"pid{os.getpid()}"]


def _start_trace(path: str) -> None:
    plain = path.removesuffix(".gz")
    stem, extension = os.path.splitext(plain)
    labels = _labels()
    if labels != ["rank0"]:
        stem = ".".join([stem, *labels])
    try:
        # A child that never uses a GPU leaves no file.
        _native.start_trace(stem, extension + path[len(plain) :], create_now=_is_root())
    except OSError as error:
        raise InstallError(f"{error}: choose another file for the trace") from None


def _finish() -> None:
    global _wanted
    wanted, _wanted = _wanted, Settings()
    if wanted.trace:
        try:
            _native.finish_trace()
        except OSError as error:
            say(f"the trace is incomplete: {error}")
    if wanted.summary:
        _print_summary()


def _print_summary() -> None:
    who = "".join(f"{label} " for label in _labels())
    summaries = _native.summaries()
    for gpu in summaries:
        live, held = gpu.whole_peak_live_bytes, gpu.whole_peak_held_bytes
        ratio = f" ({held / live:.3f} x live)" if live else ""
        spilled = gpu.peak_spilled_bytes
        spill = f", peak spilled {_native.show_size(spilled)}" if spilled else ""
        say(
            f"{who}GPU {gpu.device}: peak live {_native.show_size(live)}, "
            f"peak held {_native.show_size(held)}{ratio}{spill}, "
            f"worst waste {_native.show_size(gpu.peak_waste_bytes)}, "
            f"driver time {gpu.driver_ms:.1f} ms"
        )
    if not summaries and _is_root():
        say(f"{who}no GPU memory was allocated in this process")


def _before_fork() -> None:
    # The child cannot ask: another thread may hold the allocator's lock at the fork.
    global _forked_with_cuda
    _forked_with_cuda = _forked_with_cuda or bool(_native.summaries())


def _after_fork() -> None:
    global _wanted
    if _forked_with_cuda:
        _wanted = Settings()
        return
    if _wanted.trace:
        _start_trace(_wanted.trace)
    # The workers of `multiprocessing` skip `atexit`, but run its own finalizers.
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_finish, lambda end: util.Finalize(None, end, exitpriority=-100))
