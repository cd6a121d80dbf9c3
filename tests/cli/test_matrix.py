"""``zero3 matrix`` on stacks of tiny packages."""

import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.stacks import fixtures
from tests.stacks.fixtures import EMPTY, LIGHT, TEST

index, project, zero3 = fixtures.index, fixtures.project, fixtures.zero3
pytestmark = pytest.mark.usefixtures("project")


def sweep(*versions):
    stacks = "".join(f'[stacks."lib-{v}"]\npins.z3-lib = "{v}"\n' for v in versions)
    Path("sweep.toml").write_text(f"date = 2025-03-31\n[pins]\n{LIGHT}{stacks}")
    return "sweep.toml"


def saved():
    return json.loads(Path("out/results.json").read_text())["stacks"]


def test_one_stack_that_fails_does_not_stop_the_rest(zero3):
    outputs = ["--json", "out/results.json", "--html", "out/a.html", "--markdown", "out/a.md"]
    done = zero3("matrix", sweep("9.9", "1.2", "1.1"), *outputs, "--", "test_lib.py")
    assert done.status == 1
    assert ["test_size", "build", "FAIL", "pass"] in [row.split() for row in done.out.splitlines()]
    assert 'sweep.toml: stacks."lib-9.9".pins.z3-lib: z3-lib has no release 9.9' in done.out
    assert [(stack["status"], stack["imported"]) for stack in saved()] == [
        ("not-built", {}),
        ("failed", {"z3-lib": "1.2"}),
        ("passed", {"z3-lib": "1.1"}),
    ]

    repeated = zero3(*shlex.split(saved()[1]["tests"][0]["command"])[1:])
    assert (repeated.status, "assert 0 == 8" in repeated.out) == (1, True)

    redrawn = zero3("matrix", "--from", "out/results.json", "--html", "b.html", "--svg", "b.svg")
    assert (redrawn.status, redrawn.out) == (1, done.out)
    assert Path("b.html").read_text() == Path("out/a.html").read_text()
    assert zero3("matrix", "--from", "out/results.json", "--stack", "lib-1.1").status == 0
    assert zero3("matrix", "--from", "out/results.json", "--stack", "lib-9.9").status == 2


@pytest.mark.parametrize(
    ("source", "args", "cause"),
    [
        (TEST, ["-k", "nothing"], "no test was selected"),
        (TEST, ["--no-such-option"], "unrecognized arguments: --no-such-option"),
        ("import absent", [], "could not be collected: ModuleNotFoundError"),
        (
            "import pytest\ndef test_a(): pytest.skip('no GPU')",
            [],
            "every test was skipped: no GPU",
        ),
        ("import os\ndef test_a(): os._exit(0)", [], "pytest ended with status 0"),
    ],
)
def test_a_run_that_proves_nothing_has_no_verdict(zero3, source, args, cause):
    Path("test_lib.py").write_text(source)
    done = zero3("matrix", "old.toml", "--", "test_lib.py", *args)
    assert done.status == 2
    assert cause in done.out


@pytest.mark.parametrize("option", ["--zero-stage=3", "--log-level=INFO", "--mine value"])
def test_only_the_named_tests_run_whatever_option_comes_before(zero3, option):
    Path("conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--mine')")
    args = "--json", "out/results.json", "--", *option.split(), "test_lib.py"
    assert zero3("matrix", "old.toml", *args).status == 0
    assert [test["nodeid"] for test in saved()[0]["tests"]] == ["test_lib.py::test_size"]


def test_a_crash_of_ours_is_no_verdict(zero3, monkeypatch):
    monkeypatch.setattr("pytest_zero3.cli.matrix.run", lambda args: 1 / 0)
    done = zero3("matrix")
    assert done.status == 2
    assert "ZeroDivisionError" in done.err


def test_the_stack_wins_over_a_copy_in_the_current_folder(zero3):
    Path("z3_lib.py").write_text(EMPTY)
    assert zero3("matrix", "old.toml", "--", "test_lib.py").status == 0


def test_a_copy_that_is_forced_in_is_caught(zero3):
    Path("z3_lib.py").write_text("def size(): return 8")
    Path("conftest.py").write_text(
        "import sys, importlib.machinery as m\nsys.meta_path.insert(0, m.PathFinder)"
    )
    done = zero3("matrix", "old.toml", "--", "test_lib.py")
    assert done.status == 2
    assert f"z3_lib was imported from {Path('z3_lib.py').resolve()}, not from the stack" in done.out


def test_terminating_keeps_finished_stacks_and_ends_pytest():
    Path("test_lib.py").write_text(
        "import os, time, z3_lib\ndef test_wait():\n    if z3_lib.__version__ == '1.2':\n"
        "        open('pid.tmp', 'w').write(str(os.getpid()))\n"
        "        os.rename('pid.tmp', 'pid')\n        time.sleep(600)\n"
    )
    args = ["matrix", sweep("1.1", "1.2"), "--json", "out/results.json", "--", "test_lib.py"]
    with subprocess.Popen([sys.executable, "-m", "pytest_zero3", *args]) as process:
        while process.poll() is None and not Path("pid").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 2
    assert not psutil.pid_exists(int(Path("pid").read_text()))
    assert [stack["status"] for stack in saved()] == ["passed", "no-verdict"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("old.toml --stack nope", "old.toml: no stack is named 'nope'"),
        ("old.toml --with peft=1", "neither a requirement nor a path"),
        ("old.toml -- test_typo.py", "test_typo.py: no such file"),
        ("old.toml -- --zero-report=x", "--zero-report is for pytest run by hand"),
        ("old.toml --html test_lib.py/x", "cannot write test_lib.py/x"),
        ("old.toml --html .", "cannot write ."),
        ("old.toml --html x --json x", "x is named twice"),
        ("old.toml --json old.toml", "old.toml is an input"),
        ("--clean-cache --stack current", "--clean-cache takes no --stack"),
        ("--from old.toml", "holds no matrix results"),
    ],
)
def test_misuse_stops_before_anything_is_built(zero3, args, cause):
    done = zero3("matrix", *args.split())
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err


def test_listing_stacks(zero3):
    lines = {line.split()[0]: line for line in zero3("matrix", "--list").out.splitlines()}
    assert "peft==0.15.0" in lines["2025-03"]
    assert {"main", "latest", "trl-0.24.0"} < lines.keys()
