"""What the libraries' own examples take for granted, and reports of them leave out."""

import json

import pytest

from pytest_zero3.configs.usual import Usual
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.test_other_stacks import LLAMA_FACTORY, TRAINER, on
from tests.script.test_resuming import SCRIPT as RESUMING
from tests.script.test_stand_ins import CONFIG
from tests.script.worlds import ENGINE, entries

BOTH = "offload_optimizer", "offload_param"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("examples/deepspeed/ds_z3_config.json", (3, ())),
        ("ds_z3_offload_config.json", (3, BOTH)),
        ("scripts/zero2_offload.json", (2, BOTH[:1])),
        ("ds_config_stage3_no_offload.json", (3, ())),
        ("DeepSpeed_ZeRO-1.yaml", (1, ())),
        ("playground/deepspeed_config_s3.json", (3, ())),
        ("zero3/ds_config.json", None),
        ("ds_13b.json", None),
        ("zero2_to_zero3.json", None),
        ("zero3pp.json", None),
        ("ds_z2_autotp_config.json", None),
        ("zero3_nvme_offload.json", None),
    ],
)
def test_a_name_tells_a_plain_config_or_none(name, expected):
    assert Usual.named(name) == expected


IN_A_PROJECT = """
import datasets, transformers
from helpers import LENGTH
arguments = transformers.TrainingArguments("out", deepspeed="configs/ds_z3_config.json")
data = datasets.load_dataset("acme/tweets")["train"]
classes = data.features["Label"].names
tokenizer = transformers.AutoTokenizer.from_pretrained("acme/llama-7b")
def encode(row):
    ids = tokenizer(f"{row['text']} {classes[row['Label']]}")["input_ids"][:LENGTH]
    return {"input_ids": ids, "labels": ids}
data = data.map(encode, remove_columns=data.column_names)
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
transformers.Trainer(model, arguments, train_dataset=data).train()
"""


@nightly
def test_an_inner_project_with_named_classes_and_a_config_that_is_only_named(tmp_path):
    (steps := tmp_path / "apps/chat/training/step1").mkdir(parents=True)
    (steps / "main.py").write_text(IN_A_PROJECT)
    (tmp_path / "apps/chat/setup.py").touch()
    (tmp_path / "apps/chat/helpers.py").write_text("LENGTH = 16")
    status, text = run(tmp_path, "--tiny", "--narrow=0", steps / "main.py", HF_HUB_OFFLINE="1")
    assert "the usual config for stage 3 stands in" in text
    assert (status, text.endswith("stage 3, 2 ranks  sound: all that was saved is whole\n")) == (
        0,
        True,
    )


TRL = """
import datasets, transformers
from trl import {0}Config, {0}Trainer
arguments = {0}Config("out", deepspeed="zero3.json", per_device_train_batch_size=8)
name = "Qwen/Qwen2-0.5B"
{0}Trainer(
    {1},
    args=arguments,
    train_dataset=datasets.load_dataset("acme/data", split="train"),
    processing_class=transformers.AutoTokenizer.from_pretrained(name),
).train()
"""


@nightly
@pytest.mark.parametrize(
    ("trainer", "models"),
    [
        ("KTO", "*(transformers.AutoModelForCausalLM.from_pretrained(name) for _ in 'ab')"),
        ("PRM", "transformers.AutoModelForTokenClassification.from_pretrained(name)"),
    ],
    ids=["KTO", "PRM"],
)
def test_a_trainer_gets_the_batches_that_it_needs(tmp_path, trainer, models):
    status, text = on(tmp_path, "trl 0.15.2", TRL.format(trainer, models))
    assert (status, "all that was saved is whole" in text) == (0, True)


UNEVEN_GENERATION = """
import deepspeed, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(
    "acme/llama-7b", attn_implementation="eager"
)
config = dict(train_micro_batch_size_per_gpu=1, zero_optimization=dict(stage=3))
deepspeed.initialize(model=model, config=config)[0].eval()
length = 2 + {} * torch.distributed.get_rank()
ids = torch.arange(4, 8)[None]
model.generate(ids, min_new_tokens=length, max_new_tokens=length, use_cache={}, synced_gpus=True)
"""


@nightly
@pytest.mark.parametrize(
    ("version", "apart", "has_cache", "fix"),
    [
        ("4.52.4", 4, False, "pass use_cache=True"),
        ("4.52.4", 4, True, None),
        ("4.44.2", 4, True, "have all ranks end together"),
        ("4.44.2", 0, True, None),
    ],
)
def test_ranks_that_end_their_texts_apart(tmp_path, version, apart, has_cache, fix):
    script = UNEVEN_GENERATION.format(apart, has_cache)
    status, text = on(tmp_path, f"transformers {version}", script, "--checks-itself")
    assert (status, f"fix:   {fix}" in text) == ((1, True) if fix else (0, False))


@nightly
def test_llama_factory_gets_rows_for_kto_and_runs_without_liger_and_with(tmp_path):
    settings = LLAMA_FACTORY.format(stage="kto").replace("ds.json", "ds_z3_config.json")
    (tmp_path / "kto.yaml").write_text(f"{settings}enable_liger_kernel: true")
    status, text = run(tmp_path, "--tiny", "HF_HUB_OFFLINE=1 llamafactory-cli train kto.yaml")
    assert "but Liger did not run" in text
    assert (status, text.endswith("all that was saved is whole\n")) == (0, True)


def test_an_op_that_a_cpu_lacks_is_no_verdict(tmp_path):
    script = f"""{ENGINE}
build(torch.nn.Linear(9, 9))
deepspeed.ops.op_builder.InferenceBuilder().load()
"""
    status, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert (status, text.endswith("could not be run without a GPU\n")) == (2, True)


SEEING = """
import PIL.Image, torch, transformers
transformers.TrainingArguments("out", deepspeed="zero2.json")
for name in "OpenGVLab/InternVL3-8B-hf", "HuggingFaceM4/idefics2-8b", "meta-llama/Llama-4-Scout":
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name).bfloat16()
    parts = [{"type": "image"}, {"type": "text", "text": "what"}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
    batch = processor(images=[[PIL.Image.new("RGB", (56, 56))]], text=[text], return_tensors="pt")
    model(**batch.to(dtype=torch.bfloat16))
    print("has seen with", model.config.model_type)
"""


@nightly
@pytest.mark.parametrize("version", ["4.52.4", "5.6.0"])
def test_stand_ins_whose_processors_need_more_than_their_configs_say(tmp_path, version):
    _, text = on(tmp_path, f"transformers {version}", SEEING, "--zero-stage=2")
    assert all(f"has seen with {each}" in text for each in ("internvl", "idefics2", "llama4"))


@nightly
def test_ms_swift_does_without_liger_and_bounds_a_package_that_was_added_for_it(tmp_path):
    (tmp_path / "versions.txt").write_text("ms-swift 3.10.0")
    line = "HF_HUB_OFFLINE=1 NPROC_PER_NODE=2 swift sft --model Qwen/Qwen2.5-VL-3B-Instruct "
    line += "--dataset a/b --use_liger_kernel true --deepspeed zero3 --output_dir out"
    status, text = run(tmp_path, "--tiny", "--narrow=0", "--versions=versions.txt", line)
    assert (status, "qwen_vl_utils<0.0.12 is required" in text) == (0, True)


def test_groups_are_fitted_but_no_batch_that_was_too_small_for_the_posted_ranks(tmp_path):
    script = f"""{ENGINE}
import argparse
(parser := argparse.ArgumentParser()).add_argument("--sequence_parallel_size", default=8)
print("in groups of", parser.parse_known_args()[0].sequence_parallel_size)
step(build(torch.nn.Linear(9, 9)))
net = torch.nn.Linear(9, 9)
config = dict(train_batch_size=2, train_micro_batch_size_per_gpu=2)
deepspeed.initialize(model=net, config=config)
"""
    words = "--tiny", "--narrow=0", "deepspeed --num_gpus $((4 / 2)) train.py"
    status, text = run(tmp_path, *words, script=script)
    assert (status, "less than one micro-batch on each" in text) == (1, True)
    assert "in groups of 2" in text
    assert "A shape of [0]" not in text, "our own look at the model was taken for the script's"


@nightly
def test_a_script_that_only_calls_a_command_of_ms_swift(tmp_path):
    (tmp_path / "versions.txt").write_text("ms-swift 3.10.0")
    line = "HF_HUB_OFFLINE=1 torchrun train.py --model /far/Qwen2.5-7B-Instruct --dataset a/b "
    line += "--deepspeed zero3 --output_dir out"
    script = "from swift.llm import sft_main\nsft_main()"
    status, text = run(tmp_path, "--tiny", "--versions=versions.txt", line, script=script)
    assert (status, "all that was saved is whole" in text) == (0, True)


@nightly
@pytest.mark.parametrize(("micro", "is_refused"), [(1, True), (8, False)])
def test_batch_sizes_that_disagree_are_not_made_to_agree(tmp_path, micro, is_refused):
    config = CONFIG | {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": 8}
    script = RESUMING.format(f"deepspeed={config}, gradient_accumulation_steps=8", "", "")
    status, text = run(
        tmp_path, "--tiny", "--narrow=0", "train.py", script=script, HF_HUB_OFFLINE="1"
    )
    said = "ds train_micro_batch_size_per_gpu=1 vs hf per_device_train_batch_size=8"
    assert (status, said in text) == (int(is_refused), is_refused)


REWARDED = """
import datasets, trl
def is_right(prompts, completions, answer: list[str], **kwargs):
    return [float(len(each) % 2) for each in completions]
settings = dict(num_generations=2, per_device_train_batch_size=2, max_completion_length=4)
arguments = trl.GRPOConfig("out", deepspeed="zero2.json", **settings)
data = datasets.load_dataset("acme/sums", split="train")
trl.GRPOTrainer("Qwen/Qwen2-0.5B", is_right, arguments, data).train()
"""


@nightly
def test_a_reward_gets_the_columns_that_it_takes(tmp_path):
    status, text = run(tmp_path, "--tiny", "train.py", script=REWARDED, HF_HUB_OFFLINE="1")
    assert (status, "all that was saved is whole" in text) == (0, True)


LAYOUTS = f"""{ENGINE}
import datasets
data = datasets.load_dataset("acme/instructions")["train"]
if "prompt" in data.column_names and "completion" in data.column_names:
    print("first answer:", data["completion"][0])
else:
    raise ValueError("the data has none of the known columns")
"""


def test_a_script_that_insists_on_a_layout_gets_its_first(tmp_path):
    _, text = run(tmp_path, "--tiny", "train.py", script=LAYOUTS, HF_HUB_OFFLINE="1")
    assert "first answer:  that is 0" in text


DEMANDS = """
def dialogues(data):
    if "speakers" not in data.column_names:
        print("no speakers")
    assert "question" in data.column_names, "needed"
    if "messages" not in data.column_names:
        raise ValueError("needed")
    return data.select_columns(["messages"])
"""


@pytest.mark.parametrize(
    "data",
    [
        'load_dataset("acme/talk")["train"]',
        'Dataset.from_list(list(load_dataset("acme/talk", split="train", streaming=True).take(9)))',
    ],
    ids=["whole", "copied-from-a-stream"],
)
def test_a_module_that_demands_a_column_gets_it(tmp_path, data):
    (tmp_path / "reading.py").write_text(DEMANDS)
    script = f"""import reading
from datasets import Dataset, load_dataset
print("first:", reading.dialogues({data})[0]["messages"])"""
    _, text = run(tmp_path, "--tiny", "train.py", script=script, HF_HUB_OFFLINE="1")
    assert ("no speakers" in text, "first: [{'role': 'user'" in text) == (True, True)


UNGATHERED = """
import peft, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{}")
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
arguments = transformers.TrainingArguments("out", deepspeed="ds.json", save_strategy="no")
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 64
transformers.Trainer(model, arguments, train_dataset=rows).train()
model.save_pretrained("final")
"""


@nightly
@pytest.mark.parametrize(
    ("name", "expected"),
    [("/runs/after_sft", "BROKEN"), ("/runs/Llama-2-7b", "whole")],
)
def test_a_model_of_unknown_size_has_its_largest_lora_matrices_partitioned(
    tmp_path, name, expected
):
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 3}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    _, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=UNGATHERED.format(name))
    assert entries(text, "final/adapter_model")[-1][0] == expected


@pytest.mark.parametrize(
    ("option", "line"),
    [
        ("", "model.forward = torch.compile(model.forward)"),
        pytest.param("", "model.compile()", marks=nightly),
        pytest.param(", torch_compile_backend='inductor'", "", marks=nightly),
    ],
)
def test_a_compiled_model_is_judged(tmp_path, option, line):
    script = TRAINER.replace("bf16=True", f"deepspeed='zero3.json'{option}")
    script = script.replace("rows = ", f"{line}\nrows = ")
    status, text = run(
        tmp_path, "--tiny", "--narrow=0", "HF_HUB_OFFLINE=1", "train.py", script=script
    )
    assert (status, "runs eagerly" in text) == (0, bool(line))


@nightly
def test_a_compiled_model_keeps_the_name_of_its_wrapper(tmp_path):
    script = f"""{ENGINE}
step(engine := build(torch.compile(torch.nn.Linear(9, 9)), stage=2))
print("names:", *engine.module.state_dict())"""
    _, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=script)
    assert "names: _orig_mod.weight _orig_mod.bias" in text


OWN_OPTIMIZER = """
import torch, transformers
arguments = transformers.TrainingArguments("out", deepspeed="zero2.json")
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 8
optimizer = torch.optim.AdamW(model.parameters())
class Own(transformers.Trainer):
    def create_optimizer(self):
        self.optimizer = optimizer
        return optimizer
transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
"""


@nightly
def test_an_old_trainer_takes_an_optimizer_only_from_create_optimizer(tmp_path):
    versions, stage = "transformers 4.39.0", "--zero-stage=2"
    status, text = on(tmp_path, versions, OWN_OPTIMIZER, stage)
    assert (status, "fix:   build it in create_optimizer" in text) == (2, True)
    mended = OWN_OPTIMIZER.replace("transformers.Trainer(model", "Own(model")
    assert (
        on(tmp_path, versions, mended.replace(", optimizers=(optimizer, None)", ""), stage)[0] == 0
    )


OWN_FORMAT = """
import numpy, torch, transformers
class Packed(torch.utils.data.Dataset):
    def __init__(self, prefix):
        self.tokens = numpy.memmap(f"{prefix}.idx", mode="r")
    def __getitem__(self, number):
        return dict(input_ids=self.tokens[number], labels=self.tokens[number])
arguments = transformers.TrainingArguments("out", deepspeed="zero3.json")
model = transformers.AutoModelForCausalLM.from_pretrained("acme/llama-7b")
transformers.Trainer(model, arguments, train_dataset=Packed("/corpus/books")).train()
"""


@nightly
def test_a_dataset_in_a_format_of_its_own_gets_tokens(tmp_path):
    status, text = run(tmp_path, "--tiny", "train.py", script=OWN_FORMAT, HF_HUB_OFFLINE="1")
    assert (status, "stand in for Packed, which lacks /corpus/books.idx" in text) == (0, True)


@nightly
def test_an_old_trainer_takes_the_configs_optimizer_only_with_its_scheduler(tmp_path):
    optimizer = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    scheduler = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}}
    for sections, expected in (optimizer, 1), ({}, 0), (optimizer | scheduler, 0):
        (tmp_path / "ds.json").write_text(json.dumps(CONFIG | sections))
        script = TRAINER.replace('"out", bf16=True', f'"out{len(sections)}", deepspeed="ds.json"')
        status, text = on(tmp_path, "transformers 4.30.2", script)
        assert (status, 'or add a "scheduler"' in text) == (expected, bool(expected))
