"""Liger on a CPU: turned off at first, and then run by Triton's interpreter."""

import pytest

from tests.nightly import nightly
from tests.script.test_other_stacks import on

TRAINER = """
import torch, transformers
arguments = transformers.TrainingArguments("out", bf16=True, use_liger_kernel=True)
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 8
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""


@nightly
@pytest.mark.parametrize("day", ["2024-10-15", "2025-02-26", "2026-06-01"])
def test_a_sound_run_is_repeated_with_the_liger_of_its_day(tmp_path, day):
    status, text = on(tmp_path, f"date: {day}", TRAINER)
    first, _, second = text.partition("but Liger did not run")
    assert ("Triton's interpreter" in first, "Triton's interpreter" in second) == (False, True)
    assert (status, text.endswith("sound: all that was saved is whole\n")) == (0, True)


SAME_NUMBERS = """
import torch, transformers
from liger_kernel.transformers import _apply_liger_kernel_to_instance
for name, dtype, most in ("llama", torch.float32, 1e-4), ("gemma", torch.bfloat16, 0.05):
    model = transformers.AutoModelForCausalLM.from_pretrained(f"acme/{name}-7b").to(dtype)
    ids, found = torch.arange(4, 20)[None], []
    for _ in range(2):
        found.append(torch.autograd.grad(model(ids, labels=ids).loss, [*model.parameters()]))
        _apply_liger_kernel_to_instance(model)
    errors = [(ours - plain).norm() / plain.norm() for plain, ours in zip(*found)]
    print(name, "agrees" if 0 < max(errors) < most else errors)
"""


@nightly
def test_the_interpreter_gives_torchs_gradients(tmp_path):
    _, text = on(tmp_path, "date: 2026-06-01", SAME_NUMBERS, "--zero-stage=2")
    assert ("llama agrees" in text, "gemma agrees" in text) == (True, True)


OUTSIDE_ITS_MODULE = """
import deepspeed, torch
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
with deepspeed.zero.Init(config_dict_or_path=config):
    norm = torch.nn.RMSNorm(8)
LigerSiLUMulFunction.apply(torch.ones(1, 8), norm.weight)
"""


@nightly
def test_a_kernel_that_is_given_a_placeholder_is_a_fault_with_a_cause(tmp_path):
    status, text = on(tmp_path, "date: 2026-06-01", OUTSIDE_ITS_MODULE)
    assert (status, "a kernel reads a tensor of shape [0]" in text) == (1, True)
    assert "cause: " in text


GRPO = """
import datasets, trl
arguments = trl.GRPOConfig("out", bf16=True, use_liger_loss=True, num_generations=2)
trl.GRPOTrainer(
    "Qwen/Qwen2.5-7B", lambda completions, **_: [*map(len, completions)], arguments,
    datasets.load_dataset("acme/prompts", split="train"),
).train()
"""


@nightly
def test_a_fused_loss_that_reads_a_partitioned_head_is_found(tmp_path):
    status, text = on(tmp_path, "trl 0.17.0", GRPO)
    assert (status, "liger_kernel/chunked_loss" in text) == (1, True)
