"""The two reports that lost weights, on their own versions: stopped by the guard, and rescued."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.zero(stage=3, world_size=2),
    pytest.mark.parametrize("report", ["adapter-of-40-bytes", "modules-to-save"]),
]

REPORTS = {
    "adapter-of-40-bytes": ("reporter.json", ["--output"], {"google/gemma-3-4b-it": "gemma3"}),
    "modules-to-save": ("accelerate.yaml", [], {"microsoft/Phi-4-mini-instruct": "phi3"}),
}
BUGS = {
    "adapter-of-40-bytes": "adapter-file-of-40-bytes",
    "modules-to-save": "modules-to-save-empty",
}
SAVING = """
trainer.args.save_strategy, trainer.args.save_steps, trainer.args.learning_rate = "steps", 1, 0.03
"""
GUARDED = """
from pytest_zero3.guard import TrainerGuard
trainer.add_callback(TrainerGuard())
"""
#: Keeps the base model, and the live model's outputs, in the folder "live".
KEEP = """
from pytest_zero3 import snapshot
from pytest_zero3.unsharded import unsharded
truth, inner = snapshot(trainer.model), trainer.model.get_base_model()
vars(trainer.model).pop("forward", None)  # accelerate's autocast
with torch.no_grad():
    logits = trainer.model.eval()(input_ids=torch.tensor([[5, 9, 7, 11]])).logits
if trainer.is_world_process_zero():
    with unsharded():
        plain = type(inner)(inner.config).bfloat16()
    names = {k: k.removeprefix("base_model.model.") for k in truth if ".default" not in k}
    bare = lambda name: name.replace(".base_layer", "").replace(".original_module", "")
    plain.load_state_dict({bare(name): truth[key] for key, name in names.items()})
    plain.save_pretrained("live")
    open("live/logits.txt", "w").write(repr(logits.float().tolist()))
"""
LOAD = """
import ast, sys, torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
live = torch.tensor(ast.literal_eval(open("live/logits.txt").read()))
model = AutoModelForCausalLM.from_pretrained("live", torch_dtype=torch.bfloat16)
def distance(model):
    return (model.eval()(input_ids=torch.tensor([[5, 9, 7, 11]])).logits - live).abs().max().item()
base = distance(model)
print("distances:", base, distance(PeftModel.from_pretrained(model, sys.argv[1]).bfloat16()))
"""


@pytest.fixture
def replay(zero_launch, tmp_path, report):
    def run(before, after=""):
        shutil.copytree(Path(__file__).with_name(report), tmp_path, dirs_exist_ok=True)
        script, (config, flags, models) = tmp_path / "train.py", REPORTS[report]
        script.write_text(
            script.read_text().replace("trainer.train()", f"{before}trainer.train(){after}")
        )
        options = {"config": config, "versions": "versions.txt", "tiny": True, "models": models}
        return zero_launch("train.py", *flags, "out", cwd=tmp_path, check=False, **options)

    return run


def test_the_guard_names_the_bug_and_stops_the_first_save(replay, report, tmp_path):
    result = replay(SAVING + GUARDED)
    assert all("WeightsError" in rank.stderr and "zero3 rescue" in rank.stderr for rank in result)
    assert f"[{BUGS[report]}]" in result[0].stderr
    assert [each.name for each in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-1"]


def test_one_command_gives_an_adapter_with_the_live_outputs(replay, zero_launch, tmp_path):
    def output_of(*words):
        done = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    assert replay(SAVING, KEEP).failure is None
    said = output_of("-m", "pytest_zero3", "check", "out/checkpoint-3")
    (command,) = [shlex.split(line) for line in said.splitlines() if "zero3 rescue" in line]
    assert "rescued 1 LORA adapter" in output_of("-m", "pytest_zero3", *command[1:])

    (tmp_path / "load.py").write_text(LOAD)
    then = zero_launch("load.py", command[-1], cwd=tmp_path, versions="versions.txt").stdout
    for text, rounding in ((then, 0), (output_of("load.py", command[-1]), 0.05)):
        base, rescued = map(float, text.partition("distances:")[2].split()[:2])
        # Another release of transformers may round bfloat16 in other places.
        assert rescued <= rounding * base
        assert base > 10 * torch.finfo(torch.bfloat16).eps
