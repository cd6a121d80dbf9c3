"""Real git histories. A candidate's verdict is read from its source, so nothing is installed."""

import pytest
from packaging.version import Version

from pytest_zero3.bisect import render
from pytest_zero3.bisect.driver import Driver
from pytest_zero3.bisect.ends import Ends, read_ends
from pytest_zero3.bisect.repository import Commit, Repository
from pytest_zero3.bisect.result import BisectResult
from pytest_zero3.errors import Zero3Error
from pytest_zero3.stacks.cache import Cache
from tests.bisect.history import History


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "clone")


def search(history, good, bad, releases=None, max_unknown=20):
    """`releases` has the verdict of each published version."""
    repository = Repository(str(history.folder), Cache(history.folder.parent))
    if releases:
        ends = Ends(Version(good), Version(bad), tuple(map(Version, releases)))
    else:
        ends = read_ends("z3-lib", good, bad, repository)

    def verdict(candidate, steps_left=None):
        if isinstance(candidate, Commit):
            return history.git("show", f"{candidate.sha}:z3_lib/__init__.py")
        return releases[str(candidate)]

    result = BisectResult("z3-lib", good, bad, "installed", {}, "zero3 bisect")
    Driver(result, verdict, repository, max_unknown).run(ends)
    return result


@pytest.fixture
def patched(history):
    """Broken in 1.1; fixed on main, and picked onto the branch of 1.1.1."""
    history.commit("Begin", "good", tag="v1.0")
    history.commit("Tidy (#1)")
    shas = {"break": history.commit("Break it (#2)", "bad")}
    history.commit("Release", tag="z3_lib-1.1.0")
    history.commit("Grow (#3)")
    shas["fix"] = history.commit("Fix it (#4)", "good")
    history.commit("Release", tag="1.2")
    history.branch("patches", "z3_lib-1.1.0")
    (history.folder / "VERSION").write_text("1.1.1")
    shas["picked"] = history.commit("Prepare a patch release (#5)", "good")
    history.commit("Release", tag="v1.1.1")
    return shas


def test_from_releases_to_the_commit_that_broke_it(history, patched):
    history.git("remote", "add", "origin", "git@github.com:some/lib.git")
    result = search(history, "1.0", "1.1", {"1.0": "good", "1.0.5": "good", "1.1": "bad"})
    assert (result.release.found.id, result.commit.found.id) == ("1.1", patched["break"])
    assert render.to_text(result).endswith(
        f"first bad release: 1.1\nfirst bad commit: {patched['break'][:9]}\n"
        "  subject:      Break it (#2)\n  author date:  2025-01-04T12:00:00+00:00\n"
        "  pull request: #2 https://github.com/some/lib/pull/2\n"
    )
    assert "[#2](https://github.com/some/lib/pull/2)" in render.to_markdown(result, str)


def test_a_fix_released_from_a_patch_branch(history, patched):
    result = search(history, "1.2", "1.1", {"1.1": "bad", "1.1.1": "good", "1.2": "good"})
    assert (result.release.first, result.release.found.id) == ("good", "1.1.1")
    assert (result.commit.first, result.commit.found.id) == ("good", patched["picked"])
    assert (result.same_change.id, result.same_change.pull_request) == (patched["fix"], 4)
    assert f"main line (not probed): {patched['fix'][:9]}" in render.to_text(result)
    assert search(history, "main", "z3_lib-1.1.0").commit.found.id == patched["fix"]


def test_a_good_end_that_is_good_only_by_a_fix_of_its_own(history, patched):
    history.branch("unfixed", "z3_lib-1.1.0")
    history.commit("Later")
    result = search(history, "patches", "unfixed")
    assert (result.commit.first, result.commit.found.id) == ("good", patched["picked"])
    assert "already bad" in result.notes[0]


def test_a_fork_that_is_unknown_stays_a_suspect(history):
    fork = history.commit("Fork", "unknown")
    history.branch("side")
    history.commit("Side", "good")
    history.branch("main", fork)
    tip = history.commit("Main", "bad")
    result = search(history, "side", "main")
    assert [suspect.id for suspect in result.commit.suspects] == [fork, tip]
    assert not result.conclusive


def test_a_tag_that_differs_from_its_release_is_not_blamed(history):
    history.commit("Begin", "good", tag="v1.0")
    history.commit("Innocent")
    history.commit("Release", tag="v1.1")
    result = search(history, "1.0", "1.1", {"1.0": "good", "1.1": "bad"})
    assert (result.release.found.id, result.commit, result.conclusive) == ("1.1", None, False)
    assert "its tag, built from source, is good" in result.notes[0]


def test_unknowns_give_a_range_and_never_an_answer(history):
    history.commit("Begin", "good", tag="start")
    hidden = [history.commit(f"Murky *{number}*", "unknown") for number in range(6)]
    hidden.append(history.commit("End", "bad"))
    for limit in (2, 20):
        result = search(history, "start", "main", max_unknown=limit)
        assert [suspect.id for suspect in result.commit.suspects] == hidden
        assert (result.commit.found, result.conclusive) == (None, False)
        assert bool(result.notes) == (limit == 2)
    assert "first bad commit: " not in render.to_text(result)
    assert r"Murky \*5\*" in render.to_markdown(result, str)


def test_repositories_that_cannot_be_searched(history, patched, tmp_path):
    history.git("checkout", "--quiet", "--orphan", "island")
    history.commit("Alone")
    for good, bad, cause in [
        ("island", "main", "unrelated histories"),
        ("v1.0", "mian", "--bad mian: .* has no such revision"),
        ("0.9", "main", "--good 0.9: .* has no tag for that version"),
        ("1.2", "main", "both the commit"),
        ("--all", "main", "no such revision"),
    ]:
        with pytest.raises(Zero3Error, match=cause):
            search(history, good, bad)
    history.git("clone", "--quiet", "--depth=1", history.folder.as_uri(), "../shallow")
    for location, cause in [("shallow", "git fetch --unshallow"), ("nowhere", "no such folder")]:
        with pytest.raises(Zero3Error, match=cause):
            Repository(str(tmp_path / location), Cache(tmp_path))


def test_a_url_is_cloned_once_and_then_fetched(history, tmp_path):
    for subject in ("First", "Second"):
        sha = history.commit(subject, "good")
        assert Repository(history.folder.as_uri(), Cache(tmp_path)).resolve("main") == sha
    assert len(Cache(tmp_path).entries("repositories")) == 1
