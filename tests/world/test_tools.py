"""Everyday pytest tools: xdist, coverage, import modes, plugins, pdb and -s."""

import json

import pytest

from tests.nightly import nightly
from tests.sessions import Session

FILES = {
    "measured.py": """
        def by_rank(rank):
            if rank == 0:
                return "zero"
            return "other"

        def never():
            return None
    """,
    "extra.py": """
        import pytest, random

        @pytest.fixture
        def from_plugin():
            return 7

        def pytest_collection_modifyitems(config, items):
            # Every host gets another order. xdist's workers must agree with each other.
            random.Random(0 if hasattr(config, "workerinput") else None).shuffle(items)
    """,
    "test_a.py": """
        import os, pytest, measured

        @pytest.mark.parametrize("index", range(6))
        def test_many(zero_world, from_plugin, index, request):
            assert request.node.name.startswith(f"test_many[{index}-")
            assert from_plugin == 7
            measured.by_rank(zero_world.rank)
            zero_world.barrier()
            with open("ports", "a") as file:
                file.write(os.environ["MASTER_PORT"] + "\\n")

        def test_fails(zero_world):
            assert zero_world.rank == 0
    """,
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    arguments = ["-n2", "-pextra", "--import-mode=importlib", "--cov=measured", "--cov-report=json"]
    folder = tmp_path_factory.mktemp("tools")
    return Session(folder, "--zero-stage=3", *arguments, files=FILES).wait()


@nightly
def test_xdist_workers_each_have_a_world(session):
    expected = {f"test_many[{index}]": "passed" for index in range(6)} | {"test_fails": "failed"}
    assert session.outcomes() == expected
    assert "rank 1: failed as shown above" in session.failure("test_fails")
    assert len(set((session.folder / "ports").read_text().split())) == 2
    assert "zero3: 7 worlds ran" in session.output
    assert not session.processes()


@nightly
def test_coverage_counts_the_lines_of_every_rank(session):
    coverage = json.loads((session.folder / "coverage.json").read_text())["files"]["measured.py"]
    assert coverage["missing_lines"] == [8]


DEBUGGED = """
import time

def test_breakpoint(zero_world):
    print("hello from", zero_world.rank)
    breakpoint()
    zero_world.barrier()

def test_post_mortem(zero_world):
    secret = 100 + zero_world.rank
    assert zero_world.rank == 0
"""


@nightly
def test_pdb_stops_on_the_chosen_rank_with_no_deadline_and_s_labels_output(tmp_path):
    arguments = ["--zero-stage=3", "--zero-pdb-rank=1", "--zero-timeout=1", "--pdb", "-s"]
    typed = b"p ('rank is', zero_world.rank)\n!time.sleep(4)\nc\np ('secret is', secret)\nc\n"
    session = Session(tmp_path, *arguments, files={"test_a.py": DEBUGGED}).wait(typed)
    assert session.outcomes() == {"test_breakpoint": "passed", "test_post_mortem": "failed"}
    for shown in ("[rank 0] hello from 0", "('rank is', 1)", "('secret is', 101)"):
        assert shown in session.output


def test_auto_workers_allow_for_ranks(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "12")

    def workers(*arguments):
        config = pytester.parseconfig(*arguments)
        return config.hook.pytest_xdist_auto_num_workers(config=config)

    assert (workers(), workers("--zero-stage=3"), workers("--zero-world-size=2,4")) == (12, 6, 3)
