"""The known-bug records are well formed and point at scenarios that exist."""

import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from pytest_zero3.known_bugs import records
from pytest_zero3.suite.bugs import matches, of_test

REQUIRED = {"title", "advice", "affected", "failure", "scenarios", "bad"}
OPTIONAL = {"link", "stages", "devices", "min_world_size", "max_world_size", "last_seen", "good"}
OPTIONAL |= {"may_break", "maybe_affected", "when", "undefined_on"}


@pytest.fixture(scope="module")
def names():
    command = [sys.executable, "-m", "pytest", "--pyargs", "pytest_zero3.suite", "--co", "-q"]
    command += ["--zero-sweep", "--hypothesis-profile=zero3-deep"]  # Both add scenarios.
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.findall(r"::(\S+)", listing)


@pytest.mark.parametrize("key", records())
def test_record(key, names):
    record = records()[key]
    assert REQUIRED <= record.keys() <= REQUIRED | OPTIONAL
    assert "good" in record or "last_seen" in record
    assert all(map(Requirement, record["affected"] + record.get("maybe_affected", [])))
    assert not re.search(record["failure"], "ValueError: something else")
    for pattern in record["scenarios"] + record.get("may_break", []):
        assert any(matches(pattern, name) for name in names), pattern


def test_a_bug_is_required_only_in_its_own_scenarios_on_measured_versions():
    def strictness(test, key):
        return [bug.strict for bug in of_test(test) if bug.id == key]

    assert strictness("test_modules_to_save_are_whole[zero3-ws2]", "modules-to-save-empty") == [
        True
    ]
    assert strictness("test_any_lora_is_saved[zero3-ws2]", "modules-to-save-empty") == [False]
    assert strictness("test_adapter_save[lora-zero3-ws2]", "modules-to-save-empty") == []
    assert strictness("test_trl_save[grpo_lora-zero3-ws2]", "generation-breaks-the-trace") == [
        True,
        False,
    ]
