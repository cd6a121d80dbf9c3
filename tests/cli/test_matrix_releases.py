"""The shipped suite on the real releases of two founding reports. These download whole stacks."""

import json
import os

import pytest

from tests.nightly import nightly
from tests.stacks import fixtures

zero3 = fixtures.zero3


@pytest.fixture
def run(zero3, tmp_path, tmp_path_factory, monkeypatch):
    """Gives the exit status and the stack's result. The current folder tries to get in the way."""
    cache = os.environ.get("ZERO3_CACHE_DIR") or tmp_path_factory.getbasetemp() / "stack-cache"
    monkeypatch.setenv("ZERO3_CACHE_DIR", str(cache))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conftest.py").write_text("raise SystemExit('not for the shipped suite')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --an-option-of-this-project")

    def run(stack, requirement, scenario):
        done = zero3(
            *("matrix", "--stack", stack, "--with", requirement, "--json", "results.json"),
            *("--", "--zero-stage=3", "--runxfail", "-k", scenario),
        )
        print(done.out)
        (result,) = json.loads((tmp_path / "results.json").read_text())["stacks"]
        name, _, version = requirement.partition("==")
        assert result["imported"].get(name) == version
        return done.status, {test["scenario"]: test for test in result["tests"]}

    return run


@nightly
@pytest.mark.parametrize(("version", "expected"), [("0.14.0", 0), ("0.15.0", 1), ("0.15.1", 0)])
def test_modules_to_save_are_empty_in_one_release_of_peft(run, version, expected):
    status, tests = run("2025-03", f"peft=={version}", "test_modules_to_save_are_whole")
    assert status == expected
    if expected:
        (test,) = tests.values()
        assert "lm_head" in test["failure"]["message"]
        assert "[0]" in test["failure"]["message"]


@nightly
@pytest.mark.parametrize(
    ("stack", "version", "expected"),
    [("2025-03", "4.49.0", 1), ("2026-02", "5.0.0", 0)],
)
def test_the_adapter_file_is_empty_before_transformers_5(run, stack, version, expected):
    name = "test_sft_adapter_is_in_checkpoint"
    status, tests = run(stack, f"transformers=={version}", name)
    assert status == expected
    assert tests[f"{name}[gather]"]["outcome"] == "passed"
    if expected:
        assert "no tensors" in tests[f"{name}[no_gather]"]["failure"]["message"]
