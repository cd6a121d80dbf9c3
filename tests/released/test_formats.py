"""Files that a released version wrote still open, and what we write keeps their fields.

v1/ holds files written by commit 8893966.
"""

import json
import pickle
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pytest_zero3 import Snapshot, assert_same_weights
from pytest_zero3.bisect.log import Log
from pytest_zero3.stacks import files
from tests.stacks import fixtures

index, project, zero3 = fixtures.index, fixtures.project, fixtures.zero3
V1 = Path(__file__).with_name("v1")


def fields(value, path=""):
    """Each field's path and type. The keys of tables of packages, tests or modules are data."""
    if isinstance(value, list):
        return {found for each in value for found in fields(each, f"{path}[]")}
    if isinstance(value, dict) and not path.endswith(("installed", "imported", "fault")):
        return {found for key, each in value.items() for found in fields(each, f"{path}.{key}")}
    return {(path, "int" if isinstance(value, float) else type(value).__name__)}


def assert_keeps(name, text):
    old, new = json.loads((V1 / name).read_text()), json.loads(text)
    assert (new["format"], new["version"]) == (old["format"], 1)
    assert fields(old) - fields(new) == set()


def test_a_matrix_file():
    stacks = files.choose(str(V1 / "matrix-file.toml"), [])
    assert (len(stacks), stacks[0].name, stacks[0].select) == (8, "lightning-2.2.0", "lightning")
    assert "deepspeed==0.16.4" in [str(pin.requirement) for pin in stacks[0].pins]


def test_matrix_results(zero3, tmp_path):
    outputs = [f"--{form}={tmp_path}/a.{form}" for form in ("json", "html", "markdown", "svg")]
    done = zero3("matrix", "--from", V1 / "matrix-results.json", *outputs)
    old = json.loads((V1 / "matrix-results.json").read_text())
    assert done.status == old["exit_status"]
    assert json.loads((tmp_path / "a.json").read_text())["stacks"] == old["stacks"]
    page = (tmp_path / "a.html").read_text()
    assert all(test["scenario"] in page for stack in old["stacks"] for test in stack["tests"])


def test_a_bisect_log(tmp_path):
    lines = (V1 / "bisect-log.jsonl").read_text().splitlines(keepends=True)
    entries = list(map(json.loads, lines))
    (tmp_path / "log").write_text("".join(lines[:-1]))  # as if interrupted before its end
    with closing(Log(tmp_path / "log", entries[0]["search"], "")) as log:
        found = {name: vars(*runs[0].tests.values()) for name, runs in log.earlier.items()}
    runs = [each for each in entries if each["event"] == "run"]
    assert found == {each["candidate"]: next(iter(each["tests"].values())) for each in runs}
    assert len(found) == 8


def test_a_pickled_snapshot():
    snapshot = pickle.loads((V1 / "snapshot.pickle").read_bytes())
    assert isinstance(snapshot, Snapshot)
    assert_same_weights({"weight": torch.ones(2), "bias": torch.zeros(2)}, snapshot)


def test_the_check_json(zero3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"weight": torch.empty(0)}, "empty.safetensors")
    assert_keeps("check.json", zero3("check", "--json", "empty.safetensors", "absent").out)


def test_the_pytest_report(pytester):
    shutil.copy(V1 / "reported.txt", pytester.path / "test_a.py")
    pytester.runpytest("--zero-report=report.json")
    assert_keeps("report.json", (pytester.path / "report.json").read_text())


@pytest.mark.usefixtures("project")
def test_the_bisect_result(zero3):
    ends = "z3-lib", "--stack", "old.toml", "--good", "1.1", "--bad", "1.2"
    zero3("bisect", *ends, "--json", "result.json", "--", "test_lib.py")
    assert_keeps("bisect-result.json", Path("result.json").read_text())
