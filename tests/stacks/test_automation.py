"""tox.ini, the workflows and the action, as far as they can be tried without GitHub."""

import configparser
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pytest_zero3.stacks.files import shipped_files

ROOT = Path(__file__).parents[2]
WORKFLOWS = ROOT / ".github" / "workflows"


def steps(path):
    document = yaml.safe_load(path.read_text())
    jobs = document["jobs"].values() if "jobs" in document else [document["runs"]]
    return [step for job in jobs for step in job["steps"]]


def test_tox_has_an_environment_for_each_matrix_file():
    ini = configparser.ConfigParser()
    ini.read(ROOT / "tox.ini")
    names = {name.partition(":")[2] for name in ini if "stack" in ini[name].get("base", "")}
    assert names == set(shipped_files())


def test_the_nightly_jobs_are_the_matrix_files(tmp_path):
    (step,) = (step for step in steps(WORKFLOWS / "matrix.yml") if step.get("id") == "list")
    environ = {**os.environ, "GITHUB_OUTPUT": str(tmp_path / "output")}
    subprocess.run(["bash", "-ec", step["run"]], cwd=ROOT, env=environ, check=True)
    assert json.loads((tmp_path / "output").read_text().removeprefix("names=")) == list(
        shipped_files()
    )


@pytest.mark.parametrize(
    "name", ["../../action.yml", "bisect.yml", "gpu.yml", "matrix.yml"], ids=os.path.basename
)
def test_no_expression_is_pasted_into_a_shell(name):
    scripts = [step["run"] for step in steps(WORKFLOWS / name) if "run" in step]
    assert scripts
    assert not [script for script in scripts if "${{" in script]


@pytest.mark.parametrize(
    ("command", "inputs", "expected"),
    [
        ("matrix", {"FILE": "old.toml", "WITH": "z3-lib==1.2"}, (1, "assert 0 == 8")),
        (
            "bisect",
            {"PACKAGE": "z3-lib", "STACK": "old.toml", "GOOD": "1.1", "BAD": "1.2"},
            (0, "First bad release: 1.2"),
        ),
    ],
)
def test_inputs_arrive_as_typed_and_the_summary_is_written(project, command, inputs, expected):
    odd = project / "test_$(touch x); y.py"
    (project / "test_lib.py").rename(odd)
    inputs = {**inputs, "PYTEST_ARGS": f"'{odd.name}' -k 'size or other'", "REPO": ""}
    environ = {**os.environ, **{f"INPUT_{name}": value for name, value in inputs.items()}}
    script = ROOT / ".github" / "scripts" / "from_inputs.py"
    done = subprocess.run(
        [sys.executable, script, command, "results"],
        env={**environ, "GITHUB_STEP_SUMMARY": "summary"},
        check=False,
    )
    assert done.returncode == expected[0]
    assert expected[1] in (project / "summary").read_text()
