"""How snugmem speaks to the user."""

import contextlib
import os
import sys
import zlib

# Checksums of what this process and its ancestors have said.
_SAID = "_SNUGMEM_SAID"


class InstallError(RuntimeError):
    """snugmem cannot serve this process. The message says what to do."""

    __module__ = "snugmem"


def say(message: str) -> None:
    """Writes a line to standard error, in one piece so that ranks do not mix theirs."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"snugmem: {message}\n")
            sys.stderr.flush()


def say_once(message: str) -> None:
    """Says something that holds for the whole job: children and further ranks stay quiet."""
    said = os.environ.get(_SAID, "").split()
    checksum = f"{zlib.crc32(os.fsencode(message)):x}"
    if checksum not in said and os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ[_SAID] = " ".join([*said, checksum])
        say(message)
