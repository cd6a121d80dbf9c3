"""``zero3 check``: exit statuses, text, JSON and bad input."""

import io
import json
import os
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import save_file

from pytest_zero3.cli import main
from pytest_zero3.output.console import Console

GOOD = {"layer.weight": torch.arange(6.0).view(2, 3)}


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(GOOD, "good.safetensors")
    save_file({"layer.weight": torch.empty(0)}, "empty.safetensors")

    def run(*args):
        return main(["check", *args]), *capsys.readouterr()

    return run


def test_sound(check):
    out = "sound  good.safetensors (safetensors, 1 tensor, shapes only)\n"
    out += "       keys not checked: no config.json describes it; give --reference\n"
    assert check("good.safetensors") == (0, out, "")


def test_broken(check):
    status, out, err = check("good.safetensors", "empty.safetensors")
    assert (status, err) == (1, "")
    for part in ("[empty-tensors]", "layer.weight", "cause:", "fix:", "1 broken, 1 sound"):
        assert part in out


def test_an_fsdp_checkpoint_has_no_verdict(check, tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save(GOOD, checkpoint_id="checkpoint-5/pytorch_model_fsdp_0", no_dist=True)
    (tmp_path / "checkpoint-5" / "trainer_state.json").write_text("{}")
    status, _, err = check("checkpoint-5")
    assert (status, "an FSDP checkpoint" in err) == (2, True)


def test_reference_and_tolerance(check):
    torch.save({"layer.weight": GOOD["layer.weight"] + 0.01}, "near.pt")
    assert check("near.pt", "--reference", "good.safetensors")[0] == 1
    assert check("near.pt", "--reference", "good.safetensors", "--atol", "0.02")[0] == 0


def test_values_are_read_only_on_request(check):
    torch.save({"w": torch.tensor(torch.nan)}, "nan.pt")
    assert check("nan.pt")[0] == 0
    status, out, _ = check("nan.pt", "--values")
    assert (status, "[non-finite]" in out) == (1, True)


def test_a_warning_is_printed_and_exits_0(check):
    torch.save({"w": torch.rand(50_000)[:3]}, "view.pt")
    status, out, _ = check("view.pt")
    assert (status, "warning [bloated-file]" in out) == (0, True)


def test_json(check):
    status, out, _ = check("empty.safetensors", "--reference", "good.safetensors", "--json")
    report = json.loads(out)
    (finding,) = report["checkpoints"][0].pop("findings")
    assert status == 1
    assert report == {
        "format": "pytest-zero3-check",
        "version": 1,
        "verdict": "broken",
        "checkpoints": [
            {
                "path": "empty.safetensors",
                "verdict": "broken",
                "format": "safetensors",
                "tensors": 1,
                "compared": True,
                "keys_checked": True,
                "checked_against": "the reference",
                "unchecked_because": None,
                "error": None,
            }
        ],
        "passed_over": [],
    }
    assert all(finding.pop(prose) for prose in ("message", "cause", "fix"))
    assert finding == {
        "code": "empty-tensors",
        "severity": "error",
        "path": "empty.safetensors",
        "keys": ["layer.weight"],
        "expected": "[2, 3]",
        "found": "[0]",
        "rescue": None,
    }


def test_one_bad_path_does_not_stop_the_others(check):
    status, out, err = check("absent", "empty.safetensors", "--json")
    assert (status, err.count("\n")) == (2, 1)
    assert [each["verdict"] for each in json.loads(out)["checkpoints"]] == ["unknown", "broken"]


def test_the_same_fault_in_many_checkpoints_is_told_once(check, tmp_path):
    for step in range(1, 201):
        (tmp_path / "run" / f"checkpoint-{step}").mkdir(parents=True)
        save_file({}, f"run/checkpoint-{step}/adapter_model.safetensors")
    status, out, _ = check("run")
    assert (status, out.count("[no-tensors]")) == (1, 1)
    assert "run/checkpoint-{1..200}/adapter_model.safetensors" in out
    assert len(out.splitlines()) < 10


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent"], "absent: no such path"),
        (["new\nline"], r"new\nline: no such path"),
        (["folder"], "folder: no weights in it"),
        (["notes.txt"], "not a weights file"),
        (["list.pt"], "no state dict in it"),
        (["pipe.pt"], "not a regular file"),
        (["huge.safetensors"], "past the limit of 100,000,000"),
        (["good.safetensors", "--reference", "absent"], "the reference absent: no such path"),
        (["good.safetensors", "--reference", "cut.pt"], "cut.pt: the file is cut short"),
        (["good.safetensors", "--reference", "empty.safetensors"], "reference holds no values"),
        (["good.safetensors", "--atol", "1"], "add --reference"),
        (["good.safetensors", "--quick", "--values"], "--quick reads headers alone"),
        (["good.safetensors", "--base", "folder"], "folder: no config.json there"),
        (["good.safetensors", "--base", "notes.txt"], "not a JSON object"),
        (["folder/absent"], "folder/absent: no such path; give"),
        (["good.safetensors", "--reference", "good.safetensors", "--rtol", "nan"], "rtol is nan"),
    ],
)
def test_bad_input_is_one_line(check, tmp_path, args, message):
    (tmp_path / "folder").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "cut.pt").write_bytes(b"PK\3\4")
    (tmp_path / "huge.safetensors").write_bytes((10**9).to_bytes(8, "little") + b"{}")
    torch.save([1, 2], "list.pt")
    os.mkfifo("pipe.pt")
    status, out, err = check(*args)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
def test_an_unreadable_file_is_one_line(check):
    os.chmod("good.safetensors", 0)
    status, _, err = check("good.safetensors")
    assert (status, err.count("\n"), "Permission denied" in err) == (2, 1, True)


def test_control_characters_in_keys_stay_text(check):
    key = "a\x1b[2J\nb\u202e"
    save_file({key: torch.empty(0)}, "odd.safetensors")
    assert r"a\x1b[2J\nb\u202e" in check("odd.safetensors")[1]
    report = json.loads(check("odd.safetensors", "--json")[1])
    assert report["checkpoints"][0]["findings"][0]["keys"] == [key]


def test_nothing_is_written(check, tmp_path):
    def contents():
        return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in tmp_path.iterdir()}

    torch.save({"w": torch.rand(100, 100)}, "w.pt")
    before = contents()
    assert check(".", "--values")[0] == 1
    assert contents() == before


@pytest.mark.parametrize("terminal", [True, False])
def test_slow_work_shows_progress_on_a_terminal_only(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    for _ in Console().track(["a", "b"], "tensor"):
        time.sleep(0.3)
    assert ("2/2" in stream.getvalue()) is terminal


def test_as_a_program_on_an_ascii_terminal(check):
    save_file({"poids_é": torch.empty(0)}, "odd.safetensors")
    done = subprocess.run(
        [sys.executable, "-m", "pytest_zero3", "check", "odd.safetensors"],
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (1, b"")
    assert rb"poids_\xe9" in done.stdout


def test_strict_gives_no_verdict_where_keys_are_unchecked_and_keeps_a_fault(check):
    status, out, err = check("good.safetensors", "--strict", "--json")
    assert (status, json.loads(out)["verdict"]) == (2, "unknown")
    assert "keys were not all checked: no config.json" in err
    assert check("empty.safetensors", "--strict")[0] == 1
    assert check("good.safetensors", "--strict", "--reference", "good.safetensors")[0] == 0
