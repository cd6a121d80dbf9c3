"""The guard under plain torchrun, with no pytest and no shim, and the known bugs that it names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_zero3 import libraries
from pytest_zero3.guard.traits import SWEPT, TRAITS, bugs_for
from pytest_zero3.known_bugs import Where, records

SCRIPT = """
import sys
import deepspeed, torch
from accelerate import PartialState
from transformers import Trainer, TrainingArguments
from pytest_zero3.guard import TrainerGuard
from tests.weights.helpers import lora

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
PartialState(cpu=True)
model = lora(target_modules=["embed_tokens", "q_proj"])
config = {"train_batch_size": "auto", "zero_optimization": {"stage": 3, "reduce_bucket_size": 999}}
args = TrainingArguments(sys.argv[1], max_steps=9, save_steps=2, use_cpu=True, deepspeed=config)
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 64
try:
    Trainer(model, args, train_dataset=rows, callbacks=[TrainerGuard()]).train()
finally:
    loaded = [m for m in sys.modules if m.startswith(("_pytest", "pytest_zero3.patching"))]
    print(f"{type(sys.exc_info()[1]).__name__}, loaded {loaded}", flush=True)
    torch.distributed.barrier()
"""


def test_a_real_run_is_warned_of_a_bug_and_stopped_at_its_first_save(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    world = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    root = str(Path(__file__).parents[2])
    variables = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": root}
    done = subprocess.run(
        [*torchrun, *world, tmp_path / "train.py", tmp_path / "out"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.stdout.count("WeightsError, loaded []") == 2, done.stdout + done.stderr
    assert done.stderr.count("[frozen-embeddings-left-out]") == 1
    assert "embed_tokens.base_layer.weight" in done.stderr
    assert os.listdir(tmp_path / "out") == ["checkpoint-2"]


def test_every_trait_in_a_record_exists_and_is_used():
    used = {t for r in records().values() for item in r.get("when", ()) for t in item.split("|")}
    frameworks = {"transformers", "lightning", "pytorch_lightning"}
    assert {each for each in used if ":" not in each} == {*TRAITS, *frameworks, SWEPT}


OLD = {"deepspeed": "0.18.1", "transformers": "4.57.1", "peft": "0.17.1", "accelerate": "1.10.1"}
LORA = {"transformers", "peft", "model:llama", "method:lora"}


@pytest.mark.parametrize(
    ("versions", "stage", "traits", "due"),
    [
        (OLD, 3, LORA, []),
        (OLD, 3, {*LORA, "no_gather"}, ["adapter-file-of-40-bytes"]),
        (OLD, 2, {*LORA, "no_gather"}, []),
        (OLD | {"transformers": "5.0.0"}, 3, {*LORA, "no_gather"}, []),
        (OLD, 2, {*LORA, "accumulation"}, ["stage-2-keeps-the-last-micro-batch"]),
        (OLD, 3, {"transformers", "peft", "method:p_tuning"}, ["prompt-tuning-save-hangs"]),
        ({"peft": "0.15.0"}, 3, {*LORA, "modules_to_save"}, ["modules-to-save-empty"]),
    ],
)
def test_bugs_are_chosen_by_versions_stage_and_traits(monkeypatch, versions, stage, traits, due):
    monkeypatch.setattr(libraries, "version", versions.get)
    assert [bug.id for bug in bugs_for(traits, Where("", stage, 8, "cuda"))] == due
