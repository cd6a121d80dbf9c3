"""``zero3 matrix --against`` on a git history of a tiny package."""

import json
import shlex
from pathlib import Path

import pytest

from pytest_zero3.change.sorting import Effect, differences
from tests.bisect.history import History, snapshot
from tests.stacks import fixtures

index, project, zero3 = fixtures.index, fixtures.project, fixtures.zero3
pytestmark = pytest.mark.usefixtures("project")

NAMES = ["steady", "breaks", "is_fixed", "stays_bad", "worsens", "is_unlucky", "gets_skipped"]
TESTS = f"""
import os, pytest, z3_lib

@pytest.mark.parametrize("name", {NAMES})
def test_it(name):
    with open("runs", "a") as log:
        print(name, file=log)
    what = z3_lib.DOES.get(name)
    if what == "once" and not os.path.exists("had_bad_luck"):
        open("had_bad_luck", "w").close()
        raise TimeoutError("bad luck")
    if what == "skip":
        pytest.skip("not any more")
    if isinstance(what, type):
        raise what(f"in {{name}}, at {{os.getpid() + 100_000}}")
"""
BASE = "DOES = dict(is_fixed=KeyError, stays_bad=KeyError, worsens=KeyError)"
CHANGE = "DOES = dict(breaks=ValueError, stays_bad=KeyError, worsens=OSError, is_unlucky='once')"
COMMAND = ["matrix", "old.toml", "--with", "./lib", "--against", "main", "--json", "results.json"]


@pytest.fixture
def history(project):
    (project / "test_lib.py").write_text(TESTS)
    history = History(project / "lib")
    history.base = history.commit("Base", BASE)
    history.commit("Later work on main, which the change does not have", "DOES = {}")
    history.branch("change", history.base)
    return history


def sorted_names():
    (change,) = json.loads(Path("results.json").read_text())["changes"]
    lists = {effect.value: change[effect.value] for effect in Effect if change[effect.value]}
    return {key: [each["nodeid"].split("[")[1][:-1] for each in lists[key]] for key in lists}


def test_a_change_is_sorted_and_each_break_has_commands_that_work(zero3, history):
    history.commit("Harmless", f"{BASE}  # tidied")
    culprit = history.commit("The culprit", CHANGE)
    before = snapshot(history.folder)
    done = zero3(*COMMAND, "--markdown", "summary.md", "--", "test_lib.py")
    assert done.status == 1, done.out + done.err
    assert sorted_names() == {
        "broken": ["breaks", "worsens"],
        "fixed": ["is_fixed"],
        "failing_already": ["stays_bad"],
        "flaky": ["is_unlucky"],
    }
    assert snapshot(history.folder) == before
    assert "2 more pass" in done.out
    titles = [line for line in Path("summary.md").read_text().splitlines() if line[:4] == "### "]
    assert [title[4:10] for title in titles[:3]] == ["Broken", "Fixed ", "Failin"]

    reproduce, bisect, _ = [
        shlex.split(x) for x in done.out.splitlines() if x.startswith("    zero3")
    ]
    again = zero3(*reproduce[1:])
    assert (again.status, "ValueError: in breaks" in again.out) == (1, True)
    assert culprit[:9] in zero3(*bisect[1:]).out


def test_uncommitted_work_counts_and_the_base_runs_once(zero3, history):
    source = history.project / "z3_lib" / "__init__.py"
    source.write_text(BASE.replace("is_fixed=KeyError, ", ""))
    assert zero3(*COMMAND, "--", "test_lib.py").status == 0
    assert sorted_names() == {"fixed": ["is_fixed"], "failing_already": ["stays_bad", "worsens"]}

    Path("runs").unlink()
    source.write_text(BASE.replace("dict(", "dict(gets_skipped='skip', "))
    done = zero3(*COMMAND, "--", "test_lib.py")
    assert (done.status, sorted_names()["not_run"]) == (2, ["gets_skipped"])
    assert "whose results were cached" in done.out
    assert Path("runs").read_text().split().count("steady") == 1

    Path("test_lib.py").write_text(f"{TESTS}\n# edited")
    assert "cached" not in zero3(*COMMAND, "--", "test_lib.py").out


def test_a_change_that_does_not_build_gets_no_verdict(zero3, history):
    history.commit("Broken", "unbuildable")
    done = zero3(*COMMAND, "--", "test_lib.py")
    assert (done.status, "No verdict: " in done.out, "Broken by" in done.out) == (2, True, False)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--against", "main"], "one checkout, and none was given; add one"),
        (["--with", "./lib", "--against", "mian"], "./lib has no such revision; fetch it"),
        (["--with", "./lib", "--against", ""], "has no such revision"),
        (["--with", "./lib", "--against", "main", "--build-only"], "takes no --against"),
    ],
)
def test_misuse_is_named(zero3, history, words, said):
    done = zero3("matrix", "old.toml", *words)
    assert (done.status, said in done.err) == (2, True), done.err


def entry(outcome, message=None, bug=None):
    failure = message and {"phase": "call", "type": "Failed", "message": message}
    return {"nodeid": "t", "outcome": outcome, "failure": failure, "known_bug": bug}


@pytest.mark.parametrize(
    ("before", "after", "effect"),
    [
        (entry("known-bug", "a", "x"), entry("failed", "[XPASS(strict)] known bug x"), "fixed"),
        (entry("known-bug", "a", "x"), entry("fixed", bug="x"), "fixed"),
        (entry("known-bug", "a", "x"), entry("failed", "a"), "failing_already"),
        (entry("known-bug", "a", "x"), entry("known-bug", "b", "x"), "failing_already"),
        (entry("known-bug", "a", "x"), entry("known-bug", "b", "y"), "broken"),
        (entry("passed"), entry("known-bug", "a", "x"), "broken"),
        (entry("skipped"), entry("known-bug", "a", "x"), "failing_already"),
        (entry("skipped"), entry("failed", "a"), "broken"),
    ],
)
def test_what_a_record_expects_does_not_decide(before, after, effect):
    assert [each.effect.value for each in differences([before], [after])] == [effect]
