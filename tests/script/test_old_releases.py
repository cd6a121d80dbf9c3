"""deepspeed before 0.16 and accelerate before 1.0.1 run their own code on a CPU."""

import json

import pytest

from pytest_zero3 import libraries
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.test_other_stacks import TRAINER, on
from tests.script.test_stand_ins import CONFIG
from tests.script.worlds import ENGINE, entries

#: With SGD, one rank's plain torch gives the weights to expect.
TRAINS = """
import copy, deepspeed, torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3))
plain, batches = copy.deepcopy(net), torch.randn(3, 2, 4, 9)
config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True}
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
engine = deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]
optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
for batch in batches:
    engine.backward(engine(batch[engine.global_rank]).square().mean())
    engine.step()
    plain(batch).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
engine.save_checkpoint("out")
with deepspeed.zero.GatheredParameters(list(net.parameters())):
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
"""
VERSIONS = "0.8.2", "0.9.2", "0.9.5", "0.10.3", "0.13.1", "0.14.2", "0.15.4"


def at_both_stages(folder, version, script):
    (folder / "versions.txt").write_text(f"deepspeed {version}")
    args = "--tiny", "--narrow=0", "--versions=versions.txt", "--zero-stage=2,3"
    return run(folder, *args, "deepspeed", "train.py", script=script)


@pytest.mark.parametrize("version", ["0.12.6", *(pytest.param(v, marks=nightly) for v in VERSIONS)])
def test_it_trains_as_plain_torch_does_and_its_rank_files_are_whole(tmp_path, version):
    with_adam = f"{TRAINS}{ENGINE}step(engine := build(torch.nn.Linear(9, 9)))\n"
    with_adam += "engine.save_checkpoint('adam')"
    status, text = at_both_stages(tmp_path, version, with_adam)
    assert (status, f"deepspeed {version};" in text) == (0, True)
    assert text.count("it equals the live weights") == 4


@nightly
@pytest.mark.parametrize("stage", [0, 1])
def test_the_stages_that_sort_gradients_by_type(tmp_path, stage):
    args = "--checks-itself", f"--zero-stage={stage}"
    script = TRAINS.replace("True}", 'True, "zero_optimization": {"contiguous_gradients": False}}')
    assert on(tmp_path, "deepspeed 0.12.6", script, *args)[0] == 0


@nightly
def test_a_save_before_the_first_step_is_no_fault(tmp_path):
    script = f"{ENGINE}build(torch.nn.Linear(9, 9)).save_checkpoint('out')"
    status, text = at_both_stages(tmp_path, "0.12.6", script)
    assert (status, text.count("decays the optimizer's copy before the first step")) == (0, 2)


@nightly
@pytest.mark.parametrize(("version", "status"), [("0.9.0", 1), ("0.9.2", 0)])
def test_frozen_weights_in_rank_files(tmp_path, version, status):
    script = f"{ENGINE}net = torch.nn.Linear(9, 9)\nnet.bias.requires_grad = False\n"
    script += "step(engine := build(net))\nengine.save_checkpoint('out')"
    found, text = on(tmp_path, f"deepspeed {version}", script)
    assert (found, "[rank-files-lack-frozen-weights]" in text) == (status, bool(status))


@nightly
@pytest.mark.parametrize(("version", "crashes"), [("0.15.2", True), ("0.15.3", False)])
def test_a_skipped_module(tmp_path, version, crashes):
    script = f"""{ENGINE}
net = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9))
net.forward = lambda x: net[0](x) if engine.global_steps > 1 else net[1](net[0](x))
engine = build(net)
for _ in range(4):
    step(engine)
engine.save_checkpoint("out")
"""
    found, text = on(tmp_path, f"deepspeed {version}", script)
    assert (found, "[skipped-module-stays-in-flight]" in text) == (1, crashes)
    assert crashes or "[stage-3-applies-an-old-gradient]" in text


@nightly
@pytest.mark.parametrize("day", ["2023-05-20", "2023-06-25", "2023-12-01", "2024-05-20"])
def test_trainer_with_a_config_of_its_own(tmp_path, day):
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG | {"train_batch_size": 64}))
    (tmp_path / "versions.txt").write_text(f"date: {day}")
    script = TRAINER.replace("bf16=True", "bf16=True, deepspeed='ds.json'")
    args = "--tiny", "--narrow=0", "--versions=versions.txt", "HF_HUB_OFFLINE=1", "train.py"
    status, text = run(tmp_path, *args, script=script)
    assert (status, entries(text, "global_step3")[0][0]) == (0, "whole")


@nightly
@pytest.mark.parametrize("version", ["0.9.2", "0.12.6"])
def test_a_twin_inside_the_scripts_own_zero_init(tmp_path, version):
    script = """
import deepspeed, transformers
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
keep = transformers.deepspeed.HfDeepSpeedConfig(config)
with deepspeed.zero.Init(config_dict_or_path=config):
    model = transformers.AutoModelForCausalLM.from_pretrained("acme/opt-1b")
"""
    status, text = on(tmp_path, f"transformers 4.29.2\ndeepspeed {version}", script)
    assert (status, "whole  acme/opt-1b, as loaded" in text) == (0, True)


QLORA = """
import peft, torch, transformers
arguments = transformers.TrainingArguments("out", bf16=True, learning_rate=0.01)
config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
model = transformers.AutoModelForCausalLM.from_pretrained(
    "acme/llama-7b", quantization_config=config, {})
print("packed:", model.model.layers[0].mlp.up_proj.weight.dtype)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 64
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""


@nightly
@pytest.mark.parametrize(
    ("day", "more"),
    [
        ("2023-09-10", "device_map={'': 0}"),
        ("2024-06-01", ""),
        ("2024-11-15", ""),
        ("2025-05-01", ""),
    ],
)
def test_qlora_on_a_transformers_that_insists_on_a_gpu(tmp_path, day, more):
    status, text = on(tmp_path, f"date: {day}", QLORA.format(more), "--zero-stage=2")
    assert "[rank 0] packed: torch.uint8" in text
    assert (status, entries(text, "adapter_model")[0][0]) == (0, "whole")


@nightly
@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_that_began_on_an_old_release_and_resumes_on_this_one(tmp_path, stage):
    script = f"""{ENGINE}
engine = build(torch.nn.Linear(9, 9))
engine.load_checkpoint("old")
step(engine)
engine.save_checkpoint("new" if engine.global_steps > 1 else "old")
"""
    assert on(tmp_path, "deepspeed 0.12.6", script, f"--zero-stage={stage}")[0] == 0
    status, text = run(tmp_path, "--tiny", f"--zero-stage={stage}", "train.py", script=script)
    assert (status, entries(text, "new/global_step2")[0][0]) == (0, "whole")


@nightly
@pytest.mark.parametrize(("version", "groups"), [("0.8.2", 2), ("0.10.3", 2), ("0.8.2", 1)])
def test_a_group_of_frozen_parameters(tmp_path, version, groups):
    script = f"""{ENGINE}
net = torch.nn.Linear(9, 9)
optimizer = torch.optim.AdamW([{{"params": [net.weight]}}, {{"params": [net.bias]}}][:{groups}])
net.bias.requires_grad_(False)
config = {{"train_batch_size": 2, "zero_optimization": {{"stage": 3}}}}
step(deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0])
"""
    found, text = on(tmp_path, f"deepspeed {version}", script, "--checks-itself")
    assert (found, "only parameters that train" in text) == (groups - 1, groups == 2)


@nightly
@pytest.mark.parametrize("is_fixed", [False, True])
def test_the_first_accelerates_do_not_tell_deepspeed_of_the_ranks(tmp_path, is_fixed):
    script = f"""
import accelerate, deepspeed, torch
{is_fixed} and deepspeed.init_distributed()
net, loader = torch.nn.Linear(9, 9), torch.utils.data.DataLoader(torch.randn(8, 9))
accelerate.Accelerator().prepare(net, torch.optim.Adam(net.parameters()), loader)
"""
    versions = "accelerate 0.18.0\ndeepspeed 0.9.0"
    status, text = on(tmp_path, versions, script, "--checks-itself", "--zero-stage=2")
    assert (status == 0, "call deepspeed.init_distributed()" in text) == (is_fixed, not is_fixed)


@nightly
def test_a_release_that_cannot_be_built_gives_way(tmp_path):
    status, text = on(tmp_path, "deepspeed 0.13.0", TRAINS)
    assert (status, "deepspeed 0.13.1;" in text) == (0, True)


@nightly
@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("frozen.offload_states()", "call it only on an engine that has an optimizer"),
        ("trained.prefix", "read it from engine.module"),
        ("trained.offload_states(), trained.module.prefix", None),
    ],
)
def test_what_an_engine_lacks(tmp_path, line, fix):
    script = f"""{ENGINE}
class Wrapper(torch.nn.Sequential):
    def __getattr__(self, name):
        return "inner" if name == "prefix" else super().__getattr__(name)

config = {{"train_batch_size": 2, "zero_optimization": {{"stage": 3}}}}
frozen = deepspeed.initialize(model=torch.nn.Linear(9, 9), config=config)[0]
config["optimizer"] = {{"type": "Adam"}}
trained = deepspeed.initialize(model=Wrapper(torch.nn.Linear(9, 9)), config=config)[0]
{line}
"""
    status, text = on(tmp_path, "deepspeed 0.16.5", script, "--checks-itself")
    assert (status, (fix or "own checks passed") in text) == (int(bool(fix)), True)


@nightly
@pytest.mark.parametrize(
    ("version", "mode", "status"),
    [("0.15.3", "eval", 1), ("0.15.3", "train", 0), ("0.15.4", "eval", 0)],
)
def test_a_backward_pass_in_evaluation_mode(tmp_path, version, mode, status):
    script = f"{ENGINE}(engine := build(torch.nn.Linear(9, 9))).module.{mode}()\nstep(engine)"
    found, text = on(tmp_path, f"deepspeed {version}", script, "--checks-itself")
    assert (found, "call train() on that model" in text) == (status, bool(status))


@nightly
def test_the_verdict_behind_a_bug_of_the_cpu_alone_counts(tmp_path):
    script = f"{ENGINE}step(engine := build(torch.nn.Linear(9, 9)))\nengine.save_checkpoint('out')"
    status, text = on(tmp_path, "date: 2026-04-03", script, "--zero-stage=2")
    assert (status, "known bug [stage-2-cannot-step-on-cpu]" in text) == (0, True)


LATE_CLASS = """
import deepspeed, torch
deepspeed.init_distributed()
def define():
    return type("Net", (torch.nn.Module,), {{}})
early = {early}
with deepspeed.zero.Init():
    (early or define())()
"""


@nightly
@pytest.mark.parametrize(
    ("version", "early", "is_fault"),
    [("0.8.3", None, 1), ("0.9.5", None, 1), ("0.9.5", "define()", 0), ("0.10.0", None, 0)],
)
def test_a_class_that_is_defined_under_zero_init(tmp_path, version, early, is_fault):
    script = LATE_CLASS.format(early=early)
    status, text = on(tmp_path, f"deepspeed {version}", script, "--checks-itself")
    assert (status, "define or import that class before" in text) == (is_fault, is_fault)


OPTIMIZER_IN_INIT = """
import deepspeed, torch
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
with deepspeed.zero.Init(config_dict_or_path=config):
    net = torch.nn.Linear(9, 9)
    optimizer = torch.optim.AdamW(net.parameters())
deepspeed.initialize(model=net, optimizer=optimizer, config=config)
"""


@nightly
@pytest.mark.skipif(not libraries.satisfied("torch>=2.13"), reason="torch 2.13 brought the fault")
@pytest.mark.parametrize(
    ("torch", "first", "status"),
    [("2.12.1", "", 0), ("2.13.0", "", 1), ("2.13.0", "import torch._dynamo", 0)],
)
def test_dynamo_inside_init_fails_on_a_torch_that_has_that_fault(tmp_path, torch, first, status):
    versions = f"torch {torch}\ndeepspeed 0.20.3"
    found, text = on(tmp_path, versions, first + OPTIMIZER_IN_INIT, "--checks-itself")
    assert (found, "fix:   import torch._dynamo before zero.Init" in text) == (status, bool(status))
