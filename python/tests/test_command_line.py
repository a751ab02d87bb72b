"""The `snugmem` command, and above all that `run` behaves as `python` does."""

import os
import signal
import subprocess
import sys

import pytest

PROBE = """
import sys
print(sys.argv, sys.path, __name__, sys.flags, sys.warnoptions, sys.stdout.write_through)
print(sorted(globals()), globals().get("__file__"), sys.modules["__main__"].__dict__ is globals())
def fail():
    raise KeyError("the program's own")
fail()
"""


@pytest.fixture(autouse=True)
def _something_to_serve(machine):
    machine.add_cupy()


@pytest.mark.parametrize(
    "program",
    [
        ["tools/probe.py", "--summary", "-h", "", "two words"],
        ["--", "tools/probe.py"],
        ["-m", "tools.probe", "--trace"],
        ["-mtools.probe"],
        ["-c", PROBE, "-m", "x"],
        ["-", "argument"],
        ["tools"],
        ["missing.py"],
        ["-m", "missing"],
        ["-c", "1 +"],
        ["-c", "raise SystemExit(7)"],
        ["-c", "raise SystemExit('why')"],
        ["-c", "raise KeyboardInterrupt"],
    ],
)
def test_run_does_what_python_does(machine, program):
    machine.write("tools/probe.py", PROBE)
    machine.write("tools/__main__.py", PROBE)
    plain = machine.run(*program, stdin=PROBE, status=None)
    ours = machine.snugmem("run", *program, stdin=PROBE, status=plain.returncode)
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize(
    ("before", "options"),
    [
        (["-u", "-m", "snugmem"], ["-u"]),
        (["-OOum", "snugmem"], ["-OOu"]),
        (
            ["-W", "error::ImportWarning", "-Xutf8", "-msnugmem"],
            ["-Werror::ImportWarning", "-Xutf8"],
        ),
    ],
)
def test_run_keeps_the_options_of_python(machine, before, options):
    plain = machine.run(*options, "-c", PROBE, status=1)
    assert machine.run(*before, "run", "-c", PROBE, status=1).stdout == plain.stdout


def test_run_refuses_a_python_that_would_not_install(machine):
    result = machine.run("-I", "-m", "snugmem", "run", "-c", "print('ran')", status=1)
    assert "-I" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_reach_the_program(machine, number):
    code = "print('ready', flush=True); input()"
    with machine.start("-m", "snugmem", "run", "-c", code) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.wait(60) == -number


@pytest.mark.parametrize(
    ("args", "env", "named"),
    [
        ([], {}, "<PROGRAM>"),
        (["-m"], {}, "name a script"),
        (["--trace"], {}, "a value is required for '--trace"),
        (["--trace", "-c", "pass"], {}, "--trace"),
        (["--sumary", "job.py"], {}, "unknown option --sumary"),
        (["--page-size", "3MiB", "job.py"], {}, "'3MiB' for --page-size"),
        (["--page-size=0", "job.py"], {}, "'0' for --page-size"),
        (["--trace", "no/t.csv", "job.py"], {}, "for --trace: there is no folder"),
        (["--trace", ".", "job.py"], {}, "for --trace: it is a folder"),
        (["job.py"], {"SNUGMEM_PAGE_SIZE": "big"}, "'big' for SNUGMEM_PAGE_SIZE"),
        (["job.py"], {"SNUGMEM_SUMMARY": "maybe"}, "'maybe' for SNUGMEM_SUMMARY"),
    ],
)
def test_bad_usage_is_refused_by_name(machine, args, env, named):
    assert named in machine.snugmem("run", *args, status=2, **env).stderr


def test_help_lists_every_subcommand(machine):
    lines = machine.snugmem("--help").stdout.splitlines()
    assert {"replay", "devices", "run"} <= {line.split()[0] for line in lines if line.strip()}
    assert "--page-size" in machine.snugmem("run", "--help").stdout
    assert "--page-size" in machine.snugmem("help", "run").stdout


def test_replay_gives_its_exit_status(machine):
    machine.write("t.csv", "op,id,bytes,stream\na,0,104857600,0\n")
    assert "100.00 MiB" in machine.snugmem("replay", "t.csv").stdout
    machine.snugmem("replay", "t.csv", "--limit", "10MiB", status=1)
    machine.snugmem("replay", "missing.csv", status=2)
    machine.snugmem("rerun", status=2)


def test_ctrl_c_stops_a_replay(machine):
    pipe = machine.folder / "endless.csv"
    os.mkfifo(pipe)
    # Opening the pipe waits until the native code has opened its end.
    with machine.start("-m", "snugmem", "replay", pipe) as process, pipe.open("w"):
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


CHILDREN = """
import multiprocessing, subprocess, sys
{install}
def report():
    import cupy
    print(cupy.alloc is not None, flush=True)

if __name__ == "__main__":
    for method in ("spawn", "forkserver", "fork"):
        child = multiprocessing.get_context(method).Process(target=report)
        child.start()
        child.join()
    subprocess.run([sys.executable, "-c", "import cupy; print(cupy.alloc is not None)"], cwd="/")
"""


def test_children_get_snugmem(machine):
    assert machine.script(CHILDREN.format(install="")).stdout.split() == ["False"] * 4
    assert machine.job(CHILDREN.format(install="")).stdout.split() == ["True"] * 4
    installing = CHILDREN.format(install="import snugmem; snugmem.install()")
    assert machine.script(installing).stdout.split() == ["True"] * 4


def test_a_child_in_another_environment_gets_snugmem(machine):
    other = machine.folder / "other"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", other], check=True)
    (machine.site / "cupy.py").rename(machine.folder / "cupy.py")
    result = machine.job("""
        import subprocess
        subprocess.run(["other/bin/python", "-c", "import cupy; print(cupy.alloc is not None)"])
    """)
    assert result.stdout == "True\n"


def test_the_users_sitecustomize_still_runs(machine):
    machine.write("custom/sitecustomize.py", "print('customised'); mine = 1")
    code = "import sitecustomize, cupy; print(sitecustomize.mine, cupy.alloc is not None)"
    result = machine.job(code, PYTHONPATH=str(machine.folder / "custom"), PYTHONUNBUFFERED="1")
    assert result.stdout.splitlines()[-2:] == ["customised", "1 True"]


def test_a_child_with_a_bad_setting_does_not_run(machine):
    result = machine.job("""
        import os, subprocess, sys
        os.environ["SNUGMEM_PAGE_SIZE"] = "1"
        print(subprocess.run([sys.executable, "-c", "print('ran')"]).returncode)
    """)
    assert result.stdout == "1\n"
    assert "SNUGMEM_PAGE_SIZE" in result.stderr
