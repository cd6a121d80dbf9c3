"""``zero3 bisect`` from end to end, on tiny packages and a history that the test makes."""

import json
import shlex
from pathlib import Path

import pytest

from pytest_zero3.bisect.probe import Prober
from tests.bisect.history import History, snapshot
from tests.nightly import nightly
from tests.stacks import fixtures
from tests.stacks.fixtures import EMPTY, WHOLE

index, offline, project, zero3 = fixtures.index, fixtures.offline, fixtures.project, fixtures.zero3
pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def bisect(zero3):
    def run(options, tests="test_lib.py"):
        line = f"bisect z3-lib --stack old.toml --json result.json {options} -- {tests}"
        return zero3(*shlex.split(line))

    return run


def probes():
    return {probe["id"]: probe for probe in json.loads(Path("result.json").read_text())["probes"]}


def test_the_release_that_broke_it_even_if_that_is_expected(bisect):
    Path("test_lib.py").write_text(
        fixtures.TEST.replace("def test", "import pytest\n@pytest.mark.xfail\ndef test")
    )
    done = bisect("--good 1.0 --bad 1.4", "--zero-stage=3 test_lib.py")
    assert (done.status, done.out.splitlines()[-1]) == (0, "first bad release: 1.2")
    assert "about 1 step left" in done.err
    assert all(probe["imported"] == version for version, probe in probes().items())


def test_the_fix_with_what_each_release_forced(bisect):
    done = bisect("--bad 1.4 --good 2.2 --markdown result.md")
    assert (done.status, done.out.splitlines()[-1]) == (0, "first good release: 2.1")
    assert probes()["1.4"]["forced"] == []
    assert "z3-hub 1.0 -> 2.0" in probes()["2.1"]["forced"]
    assert "z3-hub 1.0 -> 2.0" in done.err
    assert "**First good release: 2.1**" in Path("result.md").read_text()


def test_a_commit_behind_a_merge_among_commits_that_do_not_run(bisect, project):
    history = History(project / "clone", subdirectory="python")
    history.commit("Begin", WHOLE, tag="v1.1")
    history.commit("Prepare")
    history.branch("feature")
    culprit = history.commit("Rework size", EMPTY)
    murky = [
        history.commit("Slip", "import forgotten"),
        history.commit("Slip again", "unbuildable"),
        history.commit("Slip otherwise", "def size(): raise KeyError"),
    ]
    history.commit("Recover", EMPTY)
    history.git("checkout", "--quiet", "main")
    history.merge("feature", "Merge pull request #77 from someone/feature")
    history.commit("Release", tag="v1.2")
    # The user is in the middle of things.
    history.git("bisect", "start", "v1.2", "v1.1")
    (history.project / "z3_lib" / "__init__.py").write_text("uncommitted")
    (history.folder / "notes.txt").write_text("untracked")
    before = snapshot(history.folder)

    done = bisect("--good 1.1 --bad 1.2 --repo clone --subdirectory python")
    assert done.status == 0
    assert done.out.splitlines()[-5:] == [
        "first bad release: 1.2",
        f"first bad commit: {culprit[:9]}",
        "  subject:      Rework size",
        "  author date:  2025-01-04T12:00:00+00:00",
        "  pull request: #77",
    ]
    assert {probe["verdict"] for sha, probe in probes().items() if sha in murky} == {"unknown"}
    assert snapshot(history.folder) == before


def test_every_way_of_not_running_is_unknown_and_gives_a_range(bisect, project):
    history = History(project / "clone")
    history.commit("Begin", WHOLE)
    reasons = {
        history.commit("One", "import forgotten"): "could not be collected",
        history.commit("Two", "unbuildable"): "this commit does not build",
        history.commit("Three", "def size(): return 3"): "another failure",
        history.commit("Four", "import pytest\ndef size(): pytest.skip('no')"): "skipped",
    }
    history.commit("End", EMPTY)
    done = bisect("--good HEAD~5 --bad HEAD --repo clone")
    assert done.status == 2
    assert "unknown probes leave 5 that may be the first bad commit" in done.out
    for sha, reason in reasons.items():
        assert reason in probes()[sha]["reason"]


def test_an_interrupted_search_resumes(bisect, monkeypatch):
    real, ran = Prober.run, []

    def interrupt_the_third(self, candidate):
        ran.append(str(candidate))
        if len(ran) == 3:
            raise KeyboardInterrupt
        return real(self, candidate)

    monkeypatch.setattr(Prober, "run", interrupt_the_third)
    done = bisect("--good 1.0 --bad 1.2")
    assert (done.status, "the same command resumes" in done.err) == (2, True)
    assert bisect("--good 1.0 --bad 1.2").out.endswith("first bad release: 1.2\n")
    assert ran == ["1.0", "1.2", "1.1", "1.1"]


def test_repeat_catches_a_fault_that_shows_every_second_time(bisect):
    Path("test_lib.py").write_text(
        "import pathlib, z3_lib\ndef test_size():\n"
        "    seen = pathlib.Path('seen' + z3_lib.__version__)\n"
        "    if not seen.exists(): return seen.touch()\n"
        "    assert z3_lib.size() == 8\n"
    )
    assert bisect("--good 1.1 --bad 1.4 --repeat 2").out.endswith("first bad release: 1.2\n")
    assert {version: probe["runs"] for version, probe in probes().items()} == {
        "1.1": 2,
        "1.4": 2,
        "1.2": 2,
    }


@pytest.mark.parametrize(
    ("options", "tests", "cause"),
    [
        ("--good 1.0 --bad 1.7", "", "--bad 1.7: z3-lib has no release 1.7; the nearest are"),
        ("--good 1.0 --bad main", "", "for git revisions, add --repo"),
        ("--good 1.0 --bad 1.0.0", "", "are both 1.0"),
        ("--good 1.0 --bad 1.1", "", "both ends pass"),
        ("--good 1.0 --bad 1.2", "-k nothing", "no test was selected"),
        ("--good 1.3 --bad 1.4", "", "the good end 1.3 has no verdict: test_lib.py could not be"),
        ("--good 1.0 --bad 1.2 --with Z3_lib==1.1", "", "fixes the package to be varied"),
        ("--good 1.0 --bad 1.2 --script absent.py", "", "no such file"),
        ("--good 1.0 --bad 1.2 --tiny", "", "--tiny needs --script"),
        ("--good 1.0 --bad 1.2 --repeat 0", "", "give 1 or more"),
        ("--good 1.0 --bad 1.2 --match '('", "", "no regular expression"),
        ("--good 1.0 --bad 1.2 --stack sweep-peft", "", "name just one"),
    ],
)
def test_bad_input_stops_before_the_search(bisect, options, tests, cause):
    done = bisect(options, f"test_lib.py {tests}")
    assert (done.status, done.out) == (2, "")
    assert cause in done.err.splitlines()[-1]


def test_an_unknown_package(zero3, index, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    done = zero3("bisect", "z3-lbi", "--good", "1", "--bad", "2")
    assert (done.status, "the index has no package z3-lbi" in done.err) == (2, True)


@pytest.mark.usefixtures("offline")
def test_no_network(bisect):
    done = bisect("--good 1.0 --bad 1.2")
    assert (done.status, "check the network" in done.err) == (2, True)


def test_a_script_in_a_real_world_on_the_installed_versions(zero3):
    Path("save.py").write_text(
        "import os, sys, z3_lib\n"
        "assert os.environ['WORLD_SIZE'] == '2' and os.path.isdir(sys.argv[2])\n"
        "if not z3_lib.size(): raise ValueError(f'nothing in {sys.argv[2]}')\n"
    )
    done = zero3(
        *("bisect", "z3-lib", "--good", "1.1", "--bad", "1.2", "--json", "result.json"),
        *("--script", "torchrun --nproc-per-node 2 save.py", "--script-args", "--out {tmp}"),
    )
    assert done.out.endswith("first bad release: 1.2\n"), done.err
    assert probes()["1.2"]["reason"].startswith("ValueError: nothing in /")
    assert probes()["1.2"]["imported"] == "1.2"


@nightly
def test_a_script_is_judged_by_what_it_saved(zero3):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    Path("save.py").write_text(
        "import os, deepspeed, numpy, safetensors.numpy, torch, z3_lib\n"
        "assert os.environ['ACCELERATE_DEEPSPEED_CONFIG_FILE']\n"
        "deepspeed.initialize(model=torch.nn.Sequential(torch.nn.Linear(7, 5)))\n"
        "os.mkdir('out')\n"
        "tensors = {'weight': numpy.ones(z3_lib.size())}\n"
        "safetensors.numpy.save_file(tensors, 'out/model.safetensors')\n"
    )
    done = zero3(
        *("bisect", "z3-lib", "--good", "1.1", "--bad", "1.2", "--json", "result.json"),
        *("--tiny", "--config", "ds.json", "--zero-world-size=1", "--script", "save.py"),
    )
    assert done.out.endswith("first bad release: 1.2\n"), done.err
    assert "empty-tensors" in probes()["1.2"]["reason"]
    assert not Path("out").exists()


def test_a_script_that_never_ran_zero_is_no_good_end(zero3):
    Path("save.py").write_text(
        "import numpy, safetensors.numpy, z3_lib\n"
        "safetensors.numpy.save_file({'weight': numpy.ones(z3_lib.size())}, 'a.safetensors')\n"
    )
    done = zero3(
        *("bisect", "z3-lib", "--good", "1.1", "--bad", "1.2", "--script", "save.py"),
        *("--zero-stage=3", "--zero-world-size=1"),
    )
    assert done.status == 2
    assert "the good end 1.1 has no verdict: DeepSpeed never ran" in done.err
