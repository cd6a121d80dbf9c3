"""A twin has shards where the real model would, and those are judged as one file is."""

import json

import pytest
import transformers

from pytest_zero3.tiny.names import count_in_name
from tests.cli.test_run import run
from tests.nightly import nightly
from tests.script.test_other_stacks import on
from tests.script.test_stand_ins import CONFIG
from tests.script.worlds import ENGINE, entries, finding_in

SAVES = f"""{ENGINE}
import transformers
names = {{"twin": "real-config", "large": "/m/Llama-2-7b", "small": "/m/Llama-1B"}}
load = transformers.AutoModelForCausalLM.from_pretrained
for folder, model in [(key, load(name, dtype=torch.float32)) for key, name in names.items()]:
    engine = build(model, stage3_param_persistence_threshold=0)
    before = engine._zero3_consolidated_16bit_state_dict()
    engine.backward(engine(ids := torch.arange(4, 20)[None], labels=ids).loss)
    engine.step()
    state = engine._zero3_consolidated_16bit_state_dict()
    if RANK == 0:
        model.save_pretrained(folder, True, state, max_shard_size="5GB")
        if folder == "twin":
            model.save_pretrained("roomy", state_dict=state)
            model.save_pretrained("empty", max_shard_size="5GB")
            stale = state | {{"lm_head.weight": before["lm_head.weight"]}}
            model.save_pretrained("stale", state_dict=stale, max_shard_size="5GB")
    torch.distributed.barrier()
"""
LOADS = """
import transformers
from transformers import modeling_utils as loader
config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
switch, read = transformers.integrations.HfDeepSpeedConfig(config), loader.load_state_dict
loader.load_state_dict = lambda file, **options: (
    {} if "00002-of" in file and loader.is_deepspeed_zero3_enabled() else read(file, **options))
for name in ("/m/Llama-2-7b", "/m/Llama-1B"):
    transformers.AutoModelForCausalLM.from_pretrained(name)
"""
BEST = """
import torch, transformers
arguments = transformers.TrainingArguments(
    "out", deepspeed="ds.json", max_steps=2, evaluation_strategy="steps", eval_steps=1,
    save_steps=1, load_best_model_at_end=True)
model = transformers.AutoModelForCausalLM.from_pretrained("/m/Llama-2-7b")
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 8
trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()
"""


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen2.5-0.5B-Instruct", 0.5),
        ("Qwen3-30B-A3B", 30),
        ("Mixtral-8x7B-v0.1", 56),
        ("bloomz-7b1", 7),
        ("llama_13b_hf", 13),
        ("mistral-bnb-4bit", None),
        ("opt-125m", None),
        ("3b1f09c2", None),
    ],
)
def test_the_size_that_a_name_states(name, billions):
    assert count_in_name(name) == (billions and billions * 10**9)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    transformers.LlamaConfig(vocab_size=500).save_pretrained(folder / "real-config")
    _, text = run(folder, "--tiny", "--narrow=0", "train.py", script=SAVES, HF_HUB_OFFLINE="1")
    return folder, text


def test_what_would_be_over_the_limit_is_sharded(saves):
    folder, text = saves
    indexed = {file.parent.name for file in folder.glob("*/model.safetensors.index.json")}
    single = {file.parent.name for file in folder.glob("*/model.safetensors")}
    assert (indexed, single) == ({"twin", "large", "stale"}, {"small", "roomy", "empty"})
    assert "the real one is over max_shard_size='5GB'" in text


def test_shards_are_held_to_the_live_weights(saves):
    _, text = saves
    ((state, remarks),) = entries(text, "twin/model.safetensors.index.json")
    assert (state, "it equals the live weights" in remarks) == ("whole", True)
    assert "lm_head.weight" in finding_in(text, "stale/model.safetensors.index.json")


@nightly
@pytest.mark.parametrize(("version", "status"), [("4.31.0", 1), ("4.32.0", 0)])
def test_a_best_model_in_shards(tmp_path, version, status):
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG))
    found, text = on(tmp_path, f"transformers {version}", BEST)
    assert (found, "in load_sharded_checkpoint" in text) == (status, bool(status))


def test_a_loader_that_skips_a_shard_shows_where_the_real_model_has_shards(tmp_path):
    _, text = run(tmp_path, "--tiny", "--narrow=0", "train.py", script=LOADS, HF_HUB_OFFLINE="1")
    states = [entries(text, name)[0][0] for name in ("Llama-2-7b", "Llama-1B")]
    assert states == ["BROKEN", "whole"]
    assert text.count("in shards like the real one") == 1
