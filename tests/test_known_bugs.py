import pytest

from pytest_zero3 import KnownBug, libraries
from pytest_zero3.known_bugs import Where
from pytest_zero3.plugin import bug_summary
from tests.nightly import nightly
from tests.sessions import Session

TESTS = """
import pytest
from pytest_zero3 import KnownBug

def known(name, **fields):
    fields = {"affected": ["deepspeed>=0.1"], "failure": "ValueError: the known one", **fields}
    bug = KnownBug(id=name, title=f"title of {name}", advice=f"advice for {name}", **fields)
    return pytest.mark.zero_known_bug(bug)

@known("present")
def test_fails_as_known(zero_world):
    if zero_world.rank == 1:
        raise ValueError("the known one")

@known("present")
def test_fails_otherwise(zero_world):
    raise ValueError("another")

@known("present")
def test_passes(zero_world):
    pass

@known("unfixed", last_seen={"deepspeed": "999"})
def test_passes_on_a_measured_release(zero_world):
    pass

@known("gone", last_seen={"deepspeed": "0.1"})
def test_passes_on_a_newer_release(zero_world):
    pass

@known("maybe", strict=False)
def test_is_spared(zero_world):
    pass

@known("old", affected=["deepspeed<0.1"])
def test_fails_on_a_good_release(zero_world):
    raise ValueError("the known one")

@known("stage-2", stages=[2])
def test_fails_at_another_stage(zero_world):
    raise ValueError("the known one")
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    return Session(folder, "--zero-stage=3", files={"test_a.py": TESTS}).wait()


def test_only_the_known_failure_on_the_affected_versions_is_expected(session):
    assert session.outcomes() == {
        "test_fails_as_known": "known-bug",
        "test_fails_otherwise": "failed",
        "test_passes": "failed",
        "test_passes_on_a_measured_release": "failed",
        "test_passes_on_a_newer_release": "fixed",
        "test_is_spared": "passed",
        "test_fails_on_a_good_release": "failed",
        "test_fails_at_another_stage": "failed",
    }


def test_the_summary_and_the_report_say_what_to_do(session):
    lines = ["  crash   title of present. advice for present", "  fixed   title of gone."]
    assert "\n".join([f"deepspeed {libraries.version('deepspeed')}", *lines]) in session.output
    statuses = {bug["id"]: bug["status"] for bug in session.report["known_bugs"]}
    assert statuses == {"present": "present", "gone": "fixed"}
    assert session["test_fails_as_known"]["failure"]["type"] == "ValueError"


@nightly
def test_runxfail_ignores_the_records(session):
    arguments = ["--zero-stage=3", "--runxfail", "-k", "as_known or measured"]
    assert Session(session.folder, *arguments, report="again.json").wait().outcomes() == {
        "test_fails_as_known": "failed",
        "test_passes_on_a_measured_release": "passed",
    }


@pytest.mark.parametrize("found", ["5.3.0.dev0", "5.3.0rc1"])
def test_a_prerelease_comes_before_its_release_and_may_have_the_fix(monkeypatch, found):
    monkeypatch.setattr(libraries, "version", lambda name: found)
    assert (libraries.satisfied("a>=5,<5.3"), libraries.satisfied("a>=5.3")) == (True, False)
    assert KnownBug(id="", title="", advice="", affected=["a<5.3"], failure="").may_be_fixed()


@pytest.mark.parametrize(
    ("found", "is_near"),
    [
        ("0.14.1.dev0", True),
        ("0.15.1.dev0", True),
        ("0.15.0rc1", True),
        ("0.15.2.dev0", False),
        ("0.15.1", False),
    ],
)
def test_a_development_version_may_have_the_bugs_of_its_neighbours(monkeypatch, found, is_near):
    monkeypatch.setattr(libraries, "version", lambda name: found)
    bug = KnownBug(id="", title="", advice="", affected=["a==0.15.0"], failure="")
    assert bug.applies(Where("", 3, 2, "cpu")) == is_near


def test_a_checkout_of_any_library_may_fix_any_bug(monkeypatch):
    bug = KnownBug(id="", title="", advice="", affected=["deepspeed"], failure="")
    assert not bug.may_be_fixed()
    monkeypatch.setattr(libraries, "_has_own_source", lambda name: name == "peft")
    assert bug.may_be_fixed()


def test_bugs_are_grouped_by_library_with_silent_losses_first():
    def bug(title, library, effect):
        return {"title": title, "advice": "x", "library": library, "effect": effect}

    bugs = [bug("A", "trl", "crash"), bug("B", "peft", "hang"), bug("C", "peft", "silent")]
    lines = [line.split()[:2] for line, _ in bug_summary.lines(bugs, 80, is_verbose=False)]
    peft, trl = ([name, libraries.version(name)] for name in ("peft", "trl"))
    assert lines == [peft, ["silent", "C."], ["hang", "B."], trl, ["crash", "A."]]
