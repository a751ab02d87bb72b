"""A GPU memory allocator for PyTorch and CuPy that holds what is live, plus 2%.

Call `install` before the first use of the GPU, or start the job with `python -m snugmem run`.
"""

from snugmem._install import install
from snugmem._messages import InstallError
from snugmem._native import __version__
from snugmem._sleep import sleep, tag, trim_host, unspill, wake
from snugmem._stats import Stats, stats

__all__ = [
    "InstallError",
    "Stats",
    "__version__",
    "install",
    "sleep",
    "stats",
    "tag",
    "trim_host",
    "unspill",
    "wake",
]
