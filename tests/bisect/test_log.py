from contextlib import closing

import pytest

from pytest_zero3.bisect.log import Log
from pytest_zero3.bisect.verdict import Observation, Outcome
from pytest_zero3.errors import Zero3Error

RUN = Observation({"t": Outcome("failed", "call", "E", "é\u2028\n")}, None, "1.0", ["a 1 -> 2"], 3)


@pytest.fixture
def path(tmp_path):
    """The log of a search that was interrupted after one run."""
    with closing(Log(tmp_path / "log", "one", "zero3 bisect")) as log:
        log.add("1.0", RUN)
    return log.path


def earlier(path, search="one", **options):
    with closing(Log(path, search, "zero3 bisect", **options)) as log:
        return dict(log.earlier)


def test_only_the_same_search_resumes_and_nothing_is_overwritten(path):
    text = path.read_text()
    assert earlier(path, "other") == {}
    assert earlier(path) == {"1.0": [RUN]}
    assert earlier(path, fresh=True) == earlier(path) == {}
    assert path.read_text().startswith(text)


def test_a_search_that_ended_begins_anew(path):
    with closing(Log(path, "one", "")) as log:
        log.end()
    assert earlier(path) == {}


def test_a_line_cut_short_costs_only_itself(path):
    path.write_text(path.read_text() + '{"event": "run", "sea')
    with closing(Log(path, "one", "")) as log:
        log.add("2.0", RUN)
    assert earlier(path) == {"1.0": [RUN], "2.0": [RUN]}


def test_another_file_and_a_log_in_use_are_refused(path):
    with closing(Log(path, "one", "")), pytest.raises(Zero3Error, match="another search"):
        earlier(path)
    path.write_text("my notes")
    with pytest.raises(Zero3Error, match="not a bisect log"):
        earlier(path)
    assert path.read_text() == "my notes"
