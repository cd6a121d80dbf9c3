"""``@given`` on world tests."""

import pytest

from tests.nightly import nightly
from tests.sessions import Session

TESTS = """
import os, time, pytest
from hypothesis import Phase, assume, example, given, note, settings, strategies as st

few = settings(max_examples=5, derandomize=True)

@few
@given(st.integers(), st.booleans())
@example(7, True)
def test_in_step(zero_world, tmp_path, number, keep):
    import torch.distributed as dist
    assume(keep)
    note("works")
    seen = [None, None]
    dist.all_gather_object(seen, number)
    assert seen == [number, number]
    if zero_world.rank == 0:
        with open("examples", "a") as file:
            file.write(f"{number} {os.getpid()}\\n")

class TestClass:
    @few
    @given(number=st.integers(0, 100))
    def test_shrinks(self, zero_world, number):
        assert isinstance(self, TestClass)
        assert zero_world.rank == 0 or number < 10

@pytest.mark.zero(timeout=1)
@few
@given(number=st.integers(0, 3))
def test_hangs(zero_world, number):
    if zero_world.rank == 1 and number >= 2:
        time.sleep(1000)

@given(st.data())
def test_data(zero_world, data):
    pass

@given(st.integers())
def test_skips(zero_world, number):
    pytest.skip("not today")
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    return Session(folder, "--zero-stage=3", files={"test_a.py": TESTS}).wait()


@nightly
def test_each_example_has_a_world_of_its_own(session):
    assert session["test_in_step"]["outcome"] == "passed"
    rows = [line.split() for line in (session.folder / "examples").read_text().splitlines()]
    assert rows[0][0] == "7"
    assert len({pid for _, pid in rows}) == len(rows) == 6


@nightly
def test_a_failure_on_one_rank_shrinks(session):
    text = session.failure("TestClass::test_shrinks")
    assert "assert (1 == 0 or 10 < 10)" in text
    assert text.endswith("number=10")


@nightly
def test_shrinking_survives_a_hang(session):
    text = session.failure("test_hangs")
    assert text.startswith("timed out after 1 s")
    assert text.endswith("number=2")


@nightly
def test_drawing_in_the_ranks_is_refused(session):
    assert "draw plain data in @given" in session.failure("test_data")


@nightly
def test_pytest_exit_ends_the_session(tmp_path):
    text = """
        import pytest
        from hypothesis import given, strategies as st

        @given(st.integers())
        def test_quits(zero_world, number):
            pytest.exit("enough", 7)
    """
    arguments = ["--zero-stage=3", "--zero-world-size=1"]
    assert Session(tmp_path, *arguments, files={"test_a.py": text}).wait().status == 7


@nightly
def test_a_skip_ends_the_search(session):
    assert session["test_skips"]["reason"] == "not today"
