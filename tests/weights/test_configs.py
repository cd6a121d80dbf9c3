"""What is asked of transformers, what it cannot answer, and what a config may not make it do."""

import json
import socket
import subprocess
import sys

import pytest
import torch
import transformers

from pytest_zero3 import libraries
from pytest_zero3.errors import Zero3Error
from pytest_zero3.tiny.models import build_model
from pytest_zero3.weights import assert_full_shapes, assert_same_weights, check_weights
from pytest_zero3.weights.checker import Checker
from pytest_zero3.weights.loading import architecture
from tests.weights.helpers import codes, llama, only, rewrite

FILE, CONFIG = "model.safetensors", "config.json"
UP = "model.layers.1.mlp.up_proj.weight"


def saved(folder, model=None, change=None, **config):
    (model or llama()).save_pretrained(folder)
    rewrite(folder / CONFIG, lambda values: values.update(config))
    if change:
        rewrite(folder / FILE, change)
    return folder


def dropping(*words):
    return lambda state: [state.pop(key) for key in list(state) if any(w in key for w in words)]


def renaming(old, new):
    return lambda state: state.update({k.replace(old, new): state.pop(k) for k in list(state)})


def coverage(folder):
    (result,) = Checker().results(folder)
    return result.coverage


@pytest.mark.parametrize(
    ("kind", "head", "lost"),
    [
        ("t5", None, "decoder."),
        ("phi3", None, "embed_tokens"),
        ("llama", "classifier", "score"),
        ("distilbert", None, "layer.1."),
        ("qwen3_moe", None, "experts.2."),
        ("bert", "none", "pooler.dense.bias"),
    ],
)
def test_a_lost_part_is_named_as_it_is_on_disk(tmp_path, kind, head, lost):
    finding = only(saved(tmp_path, build_model(kind, head=head), dropping(lost)))
    assert finding.code == "missing-keys"
    assert all(lost in key for key in finding.keys)


def test_fused_experts_are_sound_in_either_layout_and_not_when_flat(tmp_path):
    model = build_model("qwen3_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same_weights(tmp_path, model)
    key = "model.layers.0.mlp.experts.gate_up_proj"
    rewrite(tmp_path / FILE, lambda s: s.update({key: s[key].flatten().chunk(2)[0].clone()}))
    assert (only(tmp_path).code, only(tmp_path).keys) == ("partial-tensors", (key,))


def test_experts_saved_in_each_others_place_differ_from_the_live_model(tmp_path):
    a, b = (f"model.layers.0.block_sparse_moe.experts.{n}.w1.weight" for n in (0, 1))
    model = build_model("mixtral")
    saved(tmp_path, model, lambda state: state.update({a: state[b], b: state[a]}))
    assert codes(tmp_path) == []
    assert only(tmp_path, model).keys == ("model.layers.0.mlp.experts.gate_up_proj",)


def test_an_untied_head_is_needed_even_where_transformers_would_tie_it(tmp_path):
    folder = saved(tmp_path, build_model("t5"), tie_word_embeddings=False)  # as Flan-T5's says
    assert only(folder).keys == ("lm_head.weight",)


def test_a_base_model_under_a_config_with_a_head_is_sound_and_says_so(tmp_path):
    folder = saved(tmp_path, llama().model, architectures=["LlamaForCausalLM"])
    assert (codes(folder), coverage(folder)) == ([], ("LlamaForCausalLM without its head", None))
    rewrite(folder / FILE, dropping("norm.weight"))
    assert codes(folder) == ["missing-keys"]


@pytest.mark.parametrize("named", [None, ["LlamaForCausalLM"]])
def test_the_class_is_found_from_the_keys_where_the_config_is_silent_or_stale(tmp_path, named):
    folder = saved(tmp_path, build_model("llama", head="classifier"), architectures=named)
    assert (codes(folder), coverage(folder)) == ([], ("LlamaForSequenceClassification", None))


def test_a_lost_head_is_not_excused_by_a_class_that_has_none(tmp_path):
    def swap(state):  # Published masked language models come with a pooler that they do not use.
        dropping("lm_head")(state)
        state |= {"roberta.pooler.dense.weight": torch.ones(25, 25)}
        state |= {"roberta.pooler.dense.bias": torch.ones(25)}

    assert codes(saved(tmp_path, build_model("roberta"), swap)) == ["missing-keys"]


def test_a_wrappers_prefix_is_one_finding(tmp_path):
    def wrap(state):
        state.update({f"pretrained_model.{key}": state.pop(key) for key in list(state)})

    assert codes(saved(tmp_path, change=wrap)) == ["key-prefix"]


def test_a_layer_for_multi_token_prediction_is_not_a_surplus_layer(tmp_path):
    def add(state):
        state["model.layers.1.eh_proj.weight"] = torch.ones(2, 2)

    assert codes(saved(tmp_path, change=add, num_hidden_layers=1)) == []


def test_surplus_layers_of_experts_contradict_the_config(tmp_path):
    assert codes(saved(tmp_path, build_model("mixtral"), num_hidden_layers=1)) == [
        "config-mismatch"
    ]


def test_lora_that_is_part_of_the_architecture_is_no_leaked_adapter(tmp_path):
    change = renaming("up_proj.weight", "up_proj.lora_A.speech.weight")
    remote = {"model_type": "phi4mm", "auto_map": {"AutoConfig": "c.C"}}
    assert codes(saved(tmp_path, change=change, **remote)) == ["adapter-name-in-keys"]
    assert codes(saved(tmp_path, change=change, speech_lora={"r": 4}, **remote)) == []


@pytest.mark.parametrize(
    ("config", "change", "reason"),
    [
        ({"model_type": "novel"}, None, "has no model type 'novel'"),
        ({"model_type": "novel", "auto_map": {"AutoModel": "m.M"}}, None, "remote code"),
        ({"auto_map": {"AutoModel": "m.M"}}, renaming("model.norm", "last"), "remote code"),
        ({"architectures": ["Mine"]}, None, "has no class 'Mine'"),
        ({"model_type": None}, None, "names no model_type"),
        ({"hidden_act": "novel"}, None, "cannot be built here"),
        ({"transformers_version": "99.0"}, renaming("model.norm", "last"), "99.0 wrote it"),
        ({"transformers_version": "99.0", "intermediate_size": 9}, None, "99.0 wrote it"),
    ],
)
def test_keys_that_cannot_be_checked_are_said_to_be_so(tmp_path, config, change, reason):
    # A type that the rules for --quick do not know, so that only transformers could tell.
    folder = saved(tmp_path, build_model("phi3"), change, **config)
    assert codes(folder) == []
    with pytest.raises(Zero3Error, match=f"keys were not all checked: .*{reason}"):
        assert_full_shapes(folder, strict=True)


def test_without_transformers_the_rules_for_common_models_still_apply(tmp_path, monkeypatch):
    folder = saved(tmp_path, llama(vocab_size=61), dropping(UP))
    monkeypatch.setattr(libraries, "version", lambda name: None)
    assert only(folder).keys == (UP,)
    assert coverage(folder) == (None, "transformers is not installed")


def test_a_vocabulary_of_zero_contradicts_any_embedding(tmp_path):
    assert codes(saved(tmp_path, vocab_size=0)) == ["config-mismatch"]


def test_no_code_that_a_config_names_is_run_or_fetched(tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    (tmp_path / "mine.py").write_text(f"open({str(mark)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    reached = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: reached.append(args))
    remote = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "mine.Mine")
    kernel = dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "none/such")
    folder = saved(tmp_path, build_model("gemma3"), auto_map=remote, **kernel)
    rewrite(folder / CONFIG, lambda config: config["text_config"].update(auto_map=remote, **kernel))
    assert coverage(folder) == ("Gemma3ForConditionalGeneration", None)
    assert (mark.exists(), reached) == (False, [])


@pytest.mark.parametrize(
    "config",
    [
        {"num_hidden_layers": 10**9},
        {"num_labels": 10**9},
        {"text_config": {"depths": [2, 10**8]}},
        {"model_type": "switch_transformers", "num_experts": 9000, "num_layers": 9000},
    ],
)
def test_an_absurd_model_is_refused(tmp_path, config, monkeypatch):
    monkeypatch.setattr("pytest_zero3.weights.loading.isolation.SPARE_PARAMETERS", 1000)
    with pytest.raises(Zero3Error, match=r"model\.safetensors: its config asks for"):
        check_weights(saved(tmp_path, **config))


def test_one_model_is_built_for_many_checkpoints_and_no_state_changes(tmp_path, monkeypatch):
    for step in range(3):
        saved(tmp_path / f"checkpoint-{step}", llama(vocab_size=59))
    built, build = [], architecture.empty_model
    monkeypatch.setattr(architecture, "empty_model", lambda *a: built.append(a) or build(*a))
    state = torch.get_rng_state()
    assert check_weights(tmp_path, strict=True) == []
    assert len(built) == 1
    assert torch.equal(state, torch.get_rng_state())
    assert torch.empty(1).device.type == "cpu"


@pytest.mark.zero(stage=3)
def test_one_rank_alone_can_check_while_zero_init_is_on(zero_world, tiny_model):
    import deepspeed

    folder = zero_world.tmp_path / "model"
    tiny_model("gemma3").save_pretrained(folder)
    zero_world.barrier()
    config = zero_world.config(train_batch_size=None)
    switch = transformers.integrations.HfDeepSpeedConfig(config)
    with deepspeed.zero.Init(config_dict_or_path=config):
        if zero_world.rank == 0:
            assert_full_shapes(folder, strict=True)
        assert torch.nn.Linear(3, 3).weight.numel() == 0
    assert switch.is_zero3()
    assert transformers.integrations.is_deepspeed_zero3_enabled()


def test_quick_imports_no_library_and_says_what_it_left(tmp_path):
    code = "import sys, pytest_zero3.cli as cli; cli.main(); print({'torch'} & set(sys.modules))"
    command = [sys.executable, "-c", code, "check", "--quick", "--json", saved(tmp_path)]
    report, _, imported = subprocess.check_output(command, text=True).rpartition("}")
    (checkpoint,) = json.loads(report + "}")["checkpoints"]
    assert (checkpoint["verdict"], checkpoint["keys_checked"]) == ("sound", False)
    assert ("--quick" in checkpoint["unchecked_because"], imported.strip()) == (True, "set()")
