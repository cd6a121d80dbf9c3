import pytest

from pytest_zero3 import KnownBug, libraries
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
    assert "present: title of present\n  advice for present" in session.output
    assert "gone: fixed in these versions" in session.output
    statuses = {bug["id"]: bug["status"] for bug in session.report["known_bugs"]}
    assert statuses == {"present": "present", "gone": "fixed"}
    assert session["test_fails_as_known"]["failure"]["type"] == "ValueError"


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
