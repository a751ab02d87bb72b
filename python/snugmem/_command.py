"""The `snugmem` command: `run` is here, and the rest is in Rust."""

import os
import re
import signal
import sys

from snugmem import _install, _native, _settings
from snugmem._messages import InstallError, say

_USAGE = "Usage: snugmem run [OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGS]..."
_HELP = f"""\
Run a Python program with snugmem as the GPU allocator of PyTorch and CuPy

{_USAGE}

The program runs as it does under `python`. The processes that it starts get snugmem too.

Options:
      --summary             Print each GPU's peaks and driver time at exit
      --trace FILE          Record a trace for `snugmem replay`, gzipped if FILE ends in .gz;
                            other ranks, children and GPUs add a suffix to the name
      --spill SIZE          The host memory that may stand in for a full GPU's [default: none]
      --headroom SIZE       The GPU memory to leave free [default: none, or 64MiB with --spill]
      --release-after TIME  Give back memory that has stood idle this long, as in 30s or 5m
      --limit SIZE          The most memory to hold on each GPU
      --page-size SIZE      The size of the large pages, a multiple of 2MiB
  -h, --help                Print help

Each option can come from the environment, as in SNUGMEM_PAGE_SIZE.

Exit status: the program's; 1 if snugmem cannot serve it; 2 bad usage."""

_OPTIONS = {_settings.option(name): name for name in _settings.Settings._fields}


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit status."""
    args = sys.argv[1:]
    if args[:1] == ["run"]:
        return _run(args[1:])
    if args == ["help", "run"]:
        return _run(["--help"])
    # Python's own handler would wait for the native call to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["snugmem", *args])


def _run(args: list[str]) -> int:
    """Replaces this process with a plain `python`, which installs snugmem as any child does.

    So the program's arguments, signals, tracebacks and exit status are Python's own.
    """
    try:
        given, program = _parse(args)
        if program[0] in ("-h", "--help"):
            print(_HELP)
            return 0
        settings = _settings.resolve(given, _settings.option)
    except ValueError as error:
        say(f"error: {error}\n\n{_USAGE}")
        return 2
    try:
        if sys.flags.ignore_environment or sys.flags.no_site:
            raise InstallError(
                "`run` works through PYTHONPATH, which Python's -E, -I and -S turn off: "
                "leave that flag out, or call snugmem.install() in the program"
            )
        _install.check()
    except InstallError as error:
        say(f"error: {error}")
        return 1
    _install.hand_down(settings)
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), *program])


def _parse(args: list[str]) -> tuple[dict[str, object], list[str]]:
    """Splits the arguments into our settings and Python's command line."""
    given: dict[str, object] = {}
    rest = list(args)
    while rest and not re.match(r"[^-]|-[mc]|(-|-h|--|--help)?$", rest[0]):
        option, has_value, value = rest.pop(0).partition("=")
        name = _OPTIONS.get(option)
        if name is None:
            raise ValueError(f"unknown option {option}; Python's own go before `-m snugmem`")
        if has_value:
            given[name] = value
        elif name == "summary":
            given[name] = True
        elif rest and not rest[0].startswith("-"):
            given[name] = rest.pop(0)
        else:
            raise ValueError(f"{option} needs a value")
    if rest in ([], ["--"], ["-m"], ["-c"]):
        raise ValueError("name a script, a module or some code to run")
    return given, rest


def _interpreter_options() -> list[str]:
    """The options that this Python was started with, such as the `-u` of `torchrun`."""
    options = []
    args = iter(sys.orig_argv[1:])
    for arg in args:
        if not arg.startswith("-") or arg in ("-", "--"):
            break
        if last := re.match(r"(-[^-WXmc]*)[mc]", arg):
            options += [last[1]] if last[1] != "-" else []
            break
        options.append(arg)
        if re.fullmatch(r"-[^-WX]*[WX]|--check-hash-based-pycs", arg):
            options.append(next(args))
    return options
