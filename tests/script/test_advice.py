"""Each piece of advice is given for a real failure, and the failure goes when it is followed."""

import json

import pytest

from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.worlds import ENGINE, entries

CRASHES = """
import json, traceback, peft, transformers
from torch import nn
from pytest_zero3.script.advice.crashes import cause_of

layers = lambda: nn.Sequential(nn.Linear(9, 31), nn.Linear(31, 5))
lora = lambda: peft.get_peft_model(layers(), peft.LoraConfig(r=2, target_modules=["0"]))

def placeholders_in_the_file(fixed):
    engine = build(net := layers(), stage3_gather_16bit_weights_on_model_save=True)
    state = engine._zero3_consolidated_16bit_state_dict() if fixed else net.state_dict()
    layers().load_state_dict(state or layers().state_dict())

def load_into_partitions(fixed):
    build(net := layers())
    with GatheredParameters(list(net.parameters()), modifier_rank=0, enabled=fixed):
        net.load_state_dict(layers().state_dict())

def adapter_into_partitions(fixed):
    state, net = peft.get_peft_model_state_dict(lora()), lora()
    if not fixed:
        build(net)
    peft.set_peft_model_state_dict(net, state)

def merge(fixed):
    step(build(net := lora(), stage3_param_persistence_threshold=100))
    if not fixed:
        return net.merge_and_unload()
    with GatheredParameters(list(net.parameters())):
        if RANK == 0:
            net.save_pretrained("adapter")
    torch.distributed.barrier()
    peft.PeftModel.from_pretrained(layers(), "adapter").merge_and_unload()

def none_off_rank_0(fixed):
    state_dict = build(layers())._zero3_consolidated_16bit_state_dict()
    if RANK == 0 or not fixed:
        state_dict.items()

def initialiser(fixed):
    with deepspeed.zero.Init(dtype=torch.float32):
        net = layers()
    with GatheredParameters(net[0].weight, modifier_rank=0, enabled=fixed):
        nn.init.xavier_uniform_(net[0].weight)

def adapter_reads_the_base(fixed):
    with deepspeed.zero.Init(enabled=not fixed, dtype=torch.float32):
        net = layers()
    peft.get_peft_model(net, peft.LoHaConfig(target_modules=["0"]))

def teacher(fixed):
    with deepspeed.zero.Init(dtype=torch.float32):
        net = nn.Sequential(nn.Embedding(9, 4))
    if fixed:
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        net = deepspeed.initialize(model=net, config=config)[0]
    net(torch.tensor([1]))

def outside_its_module(fixed):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(9, 31)
            self.held = [self.inner.weight]
        def forward(self, x):
            return x @ self.held[0].view(31, 9).T
    with deepspeed.zero.Init(dtype=torch.float32):
        net = Net()
    if fixed:
        deepspeed.zero.register_external_parameter(net, net.inner.weight)
    step(build(net))

def read(fixed):
    build(net := layers())
    with GatheredParameters(net[0].weight, enabled=fixed):
        net[0].weight[3]

def kept_size(fixed):
    build(net := layers())
    torch.ones(62).view(-1, (net[0].weight.ds_shape if fixed else net[0].weight.shape)[0])

def bare_model(fixed):
    engine = build(net := layers())
    (engine if fixed else net).zero_gather_16bit_weights_on_model_save()

def fp32_input(fixed):
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": 3}
    engine = deepspeed.initialize(model=layers(), config=config)[0]
    engine(torch.ones(2, 9, dtype=torch.bfloat16 if fixed else torch.float32))

def engines_config(fixed):
    net = layers()
    net.config = transformers.LlamaConfig()
    engine = build(net)
    (engine.module if fixed else engine).config.is_encoder_decoder

causes = {}
for case in (placeholders_in_the_file, load_into_partitions, adapter_into_partitions, merge,
             none_off_rank_0, initialiser, adapter_reads_the_base, teacher,
             outside_its_module, read, kept_size, bare_model, fp32_input, engines_config):
    try:
        case(False)
    except Exception as error:
        stack = [tuple(frame) for frame in traceback.extract_tb(error.__traceback__)]
        found = cause_of(f"{type(error).__name__}: {error}", stack)
        causes[case.__name__] = found.fix if found else repr(error)
    case(True)
if RANK == 1:
    json.dump(causes, open("causes.json", "w"))

engine = build(net := layers(), stage3_gather_16bit_weights_on_model_save=True)
step(engine)
engine.save_16bit_model("export")
assert sum(parameter.ds_numel for parameter in net.parameters()) == 470
assert net[0].weight.ds_shape == (31, 9)
with GatheredParameters(list(net.parameters())):
    if RANK == 0:
        torch.save(net.state_dict(), "inside.pt")
"""
FIXES = {
    "placeholders_in_the_file": "mend the save",
    "load_into_partitions": "load them inside deepspeed.zero.GatheredParameters",
    "adapter_into_partitions": "load the adapter before",
    "merge": "save the adapter, then load",
    "none_off_rank_0": "use the result on rank 0 only",
    "initialiser": "or initialise inside",
    "adapter_reads_the_base": "load the base and add the adapter before",
    "teacher": "an engine of its own",
    "outside_its_module": "register_external_parameter",
    "read": "read it inside",
    "kept_size": "take it from parameter.ds_shape",
    "bare_model": "pass what deepspeed.initialize",
    "fp32_input": "cast the input",
    "engines_config": "read engine.module.config",
}


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    _, text = run(folder, "--tiny", "train.py", script=ENGINE + CRASHES)
    assert "raised" not in text
    return json.loads((folder / "causes.json").read_text()), text


@nightly
@pytest.mark.parametrize("case", FIXES)
def test_a_crash_gets_the_fix_that_ends_it(followed, case):
    assert FIXES[case] in followed[0][case]


@nightly
@pytest.mark.parametrize("name", ["export/pytorch_model.bin", "inside.pt", "adapter_model"])
def test_the_fixes_for_plain_deepspeed_give_whole_files(followed, name):
    ((state, remarks),) = entries(followed[1], name)
    assert (state, "it equals the live weights" in remarks) == ("whole", True)


@nightly
def test_a_merge_into_placeholders_is_a_fault_though_the_script_goes_on(followed):
    assert "fault: an adapter was merged wrongly\n" in followed[1]


HANGS = {
    "building": (
        "deepspeed.init_distributed()\nwith deepspeed.zero.Init(enabled=ON): torch.nn.Linear(8, 8)",
        "building or loading a model is a collective",
    ),
    "forward": (
        "engine = build(torch.nn.Linear(9, 9))\nif ON: engine(torch.ones(9))",
        "an evaluation on one rank",
    ),
    "gather": (
        "build(net := torch.nn.Linear(9, 9))\n"
        "with GatheredParameters(net.weight, enabled=ON): pass",
        "Enter GatheredParameters on every rank",
    ),
    "load": (
        "engine = build(torch.nn.Linear(9, 9), stage3_param_persistence_threshold=10)\n"
        "engine.save_checkpoint('out')\n"
        "if ON: engine.load_checkpoint('out')",
        "Loading a DeepSpeed checkpoint is a collective",
    ),
}


def hang(folder, name, on):
    script = f"{ENGINE}ON = {on}\n{HANGS[name][0]}\ntorch.distributed.barrier()"
    return run(folder, "--tiny", "--checks-itself", "train.py", script=script)


@pytest.mark.parametrize(
    "name", [name if name == "building" else pytest.param(name, marks=nightly) for name in HANGS]
)
def test_a_hang_is_blamed_on_what_the_rank_was_doing(tmp_path, name):
    status, text = hang(tmp_path, name, "RANK == 0")
    assert (status, HANGS[name][1] in text, "a save" in text) == (1, True, False)


@nightly
@pytest.mark.parametrize("name", HANGS)
def test_a_hang_goes_once_every_rank_takes_part(tmp_path, name):
    assert hang(tmp_path, name, "True")[0] == 0


PRELUDE = """
import sys, accelerate, peft, torch, transformers
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 64
load = lambda: transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
"""
SAVERS = {
    "trainer": (
        """
arguments = transformers.TrainingArguments("out", save_strategy="no")
trainer = transformers.Trainer(model := load(), arguments, train_dataset=rows)
trainer.train()
""",
        "model.save_pretrained('out')",
        "call trainer.save_model(folder) on every rank",
        "trainer.save_model('fixed')",
    ),
    "accelerate": (
        """
accelerator = accelerate.Accelerator()
model = peft.get_peft_model(load(), peft.LoraConfig(r=64))
loader = torch.utils.data.DataLoader(rows)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
accelerator.backward(model(**next(iter(loader))).loss)
save = accelerator.unwrap_model(model).save_pretrained
""",
        "if accelerator.is_main_process: save('out')",
        "call accelerator.get_state_dict(model) on every rank, and on rank 0 pass it",
        "state = accelerator.get_state_dict(model)\n"
        "if accelerator.is_main_process: save('fixed', state_dict=state)",
    ),
    "lightning": (
        """
import lightning
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(9, 9)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
trainer = lightning.Trainer(strategy="deepspeed_stage_3", logger=False, enable_checkpointing=False)
trainer.fit(net := Net(), torch.utils.data.DataLoader(torch.ones(64, 9)))
""",
        "if trainer.is_global_zero: torch.save(net.state_dict(), 'out.pt')",
        "call trainer.save_checkpoint(path)",
        "trainer.save_checkpoint('fixed')\n"
        "if trainer.is_global_zero:\n"
        "    convert_zero_checkpoint_to_fp32_state_dict('fixed', 'fixed.pt')",
    ),
}


@nightly
@pytest.mark.parametrize("framework", SAVERS)
def test_each_framework_gets_a_fix_that_works_for_it(tmp_path, framework):
    start, broken, fix, mended = SAVERS[framework]
    yaml = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n"
    args = "--tiny", "--config=a.yaml", "train.py"
    (tmp_path / "a.yaml").write_text(yaml)
    status, text = run(tmp_path, *args, script=PRELUDE + start + broken, HF_HUB_OFFLINE="1")
    assert (status, fix in text) == (1, True)
    if framework != "lightning":
        assert "zero3_save_16bit_model" in text
        (tmp_path / "a.yaml").write_text(f"{yaml}  zero3_save_16bit_model: true\n")
    assert run(tmp_path, *args, script=PRELUDE + start + mended, HF_HUB_OFFLINE="1")[0] == 0


LIGHTNING = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        {early}
    def configure_model(self):
        {late}
    def training_step(self, batch):
        return self.net(**batch).loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
trainer = lightning.Trainer(strategy="deepspeed_stage_3", logger=False)
trainer.fit(Net(), torch.utils.data.DataLoader(rows))
"""
LOAD = "self.net = load()"
TELL = "self.kept = transformers.integrations.HfDeepSpeedConfig(self.trainer.strategy.config)"
END = """
accelerator = accelerate.Accelerator()
model, loader = load(), torch.utils.data.DataLoader(rows)
model, *_ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
{}
"""
STEPS = "accelerator.end_training()", "accelerator.get_state_dict(model)"
TOKENS = """
arguments = transformers.TrainingArguments("out", save_strategy="no")
model = load()
model.save_pretrained = lambda folder, state_dict, **_: state_dict["lm_head.weight"]
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
"""
EVALUATION = """
arguments = transformers.TrainingArguments("out", save_strategy="no", eval_on_start={})
trainer = transformers.Trainer(load(), arguments, train_dataset=rows, eval_dataset=rows[:2])
{}
trainer.train()
"""
OWN_GROUP = """
import deepspeed
torch.distributed.init_process_group("nccl")
{}
config = dict(train_batch_size=2, train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1)
kept = transformers.integrations.HfDeepSpeedConfig(config | dict(zero_optimization=dict(stage=3)))
load()
"""
UNDER_INIT = """
import deepspeed
deepspeed.init_distributed()
with deepspeed.zero.Init(dtype=torch.float32, enabled={}):
    net = torch.nn.Linear(9, 31)
config = {{"train_micro_batch_size_per_gpu": 1, "zero_optimization": {{"stage": {}}}}}
engine = deepspeed.initialize(None, net, torch.optim.AdamW(net.parameters()), config=config)[0]
engine.backward(engine(torch.ones(9)).sum())
"""
GATHERS = "  zero3_save_16bit_model: true\n"
#: The script with its YAML's last line, words of the fix, and each way to follow it.
WHOLE_SCRIPTS = {
    "configure_model": (
        (LIGHTNING.format(early="pass", late=LOAD), None),
        "load the model outside them, as in __init__",
        (LIGHTNING.format(early=LOAD, late="pass"), None),
        (LIGHTNING.format(early="pass", late=f"{TELL}; {LOAD}"), None),
    ),
    "end_training": (
        (END.format("; ".join(STEPS)), GATHERS),
        "save before accelerator.end_training()",
        (END.format("; ".join(STEPS[::-1])), GATHERS),
    ),
    "evaluation_first": (
        (EVALUATION.format(False, "trainer.evaluate()"), ""),
        "set eval_on_start=True",
        (EVALUATION.format(True, ""), ""),
    ),
    "own_process_group": (
        (OWN_GROUP.format(""), None),
        "call deepspeed.init_distributed()",
        (OWN_GROUP.format("deepspeed.init_distributed()"), None),
    ),
    "init_at_stage_2": (
        (UNDER_INIT.format(True, 2), None),
        "build the model outside zero.Init",
        (UNDER_INIT.format(False, 2), None),
        (UNDER_INIT.format(True, 3), None),
    ),
    "empty_state_dict": ((TOKENS, ""), "Trainer saves an empty state dict", (TOKENS, GATHERS)),
}


@nightly
@pytest.mark.parametrize("name", WHOLE_SCRIPTS)
def test_a_fault_of_a_whole_script_goes_with_its_fix(tmp_path_factory, name):
    def outcome(script, yaml):
        folder, args = tmp_path_factory.mktemp(name), ["--tiny", "--checks-itself"]
        if yaml is not None:
            start = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n"
            (folder / "a.yaml").write_text(start + yaml)
            args.append("--config=a.yaml")
        return run(folder, *args, "train.py", script=PRELUDE + script, HF_HUB_OFFLINE="1")

    broken, fix, *mended = WHOLE_SCRIPTS[name]
    status, text = outcome(*broken)
    # That one is raised before ZeRO has started.
    assert (status, fix in text) == (2 if name == "own_process_group" else 1, True)
    assert [outcome(*each)[0] for each in mended] == [0] * len(mended)


@nightly
def test_an_abort_in_gloo_shows_its_reason(tmp_path):
    script = f"""{ENGINE}
build(torch.nn.Linear(9, 9))
own = torch.ones(8, dtype=[torch.float32, torch.bfloat16][RANK])
torch.distributed.all_gather([own.clone(), own.clone()], own)
"""
    status, text = run(tmp_path, "--tiny", "-q", "train.py", script=script)
    assert (status, "unlike sizes or dtypes" in text, "EnforceNotMet" in text) == (1, True, True)


@nightly
def test_a_rank_that_leaves_the_loop_under_torchs_own_check(tmp_path):
    script = f"""{ENGINE}
engine = build(torch.nn.Linear(9, 31), stage3_param_persistence_threshold=0)
for _ in range(STEPS):
    step(engine)
torch.distributed.all_reduce(torch.ones(1))
"""
    args = "--checks-itself", "TORCH_DISTRIBUTED_DEBUG=DETAIL", "train.py"
    status, text = run(tmp_path, *args, script=script.replace("STEPS", "1 + RANK"))
    assert (status, "one rank left the steps" in text) == (1, True)
    assert run(tmp_path, *args, script=script.replace("STEPS", "2"))[0] == 0


@nightly
@pytest.mark.parametrize(("more", "expected"), [("mixed_precision: bf16", 2), ("", 0)])
def test_a_yaml_that_names_a_json_and_one_of_its_settings(tmp_path, more, expected):
    config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}
    (tmp_path / "ds.json").write_text(json.dumps(config | {"train_batch_size": 2}))
    yaml = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"
    (tmp_path / "a.yaml").write_text(yaml + more)
    words = "--tiny", "--checks-itself", "accelerate launch --config_file a.yaml train.py"
    status, text = run(tmp_path, *words, script=PRELUDE + END.format(""), HF_HUB_OFFLINE="1")
    assert (status, "remove those settings there" in text) == (expected, bool(expected))
    assert "narrowed down" not in text


TRAINER = """
import os, torch, transformers
from safetensors import safe_open
zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": GATHERS}
config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
arguments = transformers.TrainingArguments("out", deepspeed=config, report_to=[])
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama")
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 8
"""


@nightly
@pytest.mark.parametrize("gathers", [False, True])
def test_a_callback_finds_the_models_file_only_if_the_config_allows_gathering(tmp_path, gathers):
    script = f"""{TRAINER.replace("GATHERS", str(gathers))}
class Reader(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        if args.should_save:
            safe_open(f"out/checkpoint-{{state.global_step}}/model.safetensors", "pt")
transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Reader]).train()
"""
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert (status, "this callback reads the model's file" in text) == (not gathers, not gathers)


@nightly
def test_a_script_that_only_evaluates_can_be_tried_without_zero(tmp_path):
    script = f"""{TRAINER.replace("GATHERS", "True")}
model.lm_head.register_forward_hook(lambda _, given, made: made.view(7, 11))
transformers.Trainer(model, arguments).predict(rows)
"""
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert status == 2
    assert text.endswith("no verdict: the script also crashes without ZeRO\n")
