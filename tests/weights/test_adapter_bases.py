"""Adapters against what peft builds on their base, and what shows without the base."""

import dataclasses
import json

import peft
import pytest
import transformers

from pytest_zero3.cli import main
from pytest_zero3.suite.sweeps.registries import method_config, methods
from pytest_zero3.tiny.models import build_model
from pytest_zero3.weights import assert_same_weights, check_weights, read_weights, snapshot
from pytest_zero3.weights.checker import Checker
from tests.weights.helpers import codes, llama, lora, moved, only, rewrite

pytestmark = pytest.mark.filterwarnings("ignore")

FILE, CONFIG = "adapter_model.safetensors", "adapter_config.json"
#: Their constructors read values, which a model on the meta device does not have.
NEED_VALUES = {"BOFT", "FROD", "SHIRA", "UNILORA", "XLORA", "ADAMSS"}


def pretrained(folder, model):
    model.save_pretrained(folder / "base")
    return type(model).from_pretrained(folder / "base")


def dropping(word):
    return lambda state: [state.pop(key) for key in list(state) if word in key]


def config_for(method, base, tmp_path):
    if method != "XLORA":
        return method_config(method)
    moved(lora(llama(hidden_size=32, num_key_value_heads=2))).save_pretrained(tmp_path / "expert")
    base.config.use_cache = False
    return method_config(method, hidden_size=32, adapters={"0": str(tmp_path / "expert")})


@pytest.mark.parametrize("method", methods())
def test_every_method_is_sound_and_each_of_its_tensors_matters(method, tmp_path):
    if method == "ADAMSS":
        pytest.importorskip("sklearn")
    base = pretrained(tmp_path, llama(hidden_size=32, num_key_value_heads=2))
    model = moved(peft.get_peft_model(base, config_for(method, base, tmp_path)))
    truth = snapshot(model)
    model.save_pretrained(folder := tmp_path / "adapter")
    assert check_weights(folder, values=True, strict=method not in NEED_VALUES) == []
    assert_same_weights(folder, truth)

    saved = read_weights(folder)
    for key in [key for key in saved if ".layers.0." not in key]:
        less = dataclasses.replace(saved, specs={k: s for k, s in saved.specs.items() if k != key})
        assert check_weights(less, truth)
        assert method in NEED_VALUES or check_weights(less)
        wrong = {**saved, key: saved[key] + 1}
        assert check_weights(dataclasses.replace(saved, load=wrong.__getitem__), truth)


@pytest.mark.parametrize("lost", [".layers.1.", "v_proj", "layers.0.self_attn.q_proj", "lm_head"])
def test_with_its_base_at_hand_any_loss_shows(tmp_path, lost):
    options = {"target_modules": ["q_proj", "v_proj", "absent"], "modules_to_save": ["lm_head"]}
    lora(pretrained(tmp_path, llama()), **options).save_pretrained(folder := tmp_path / "adapter")
    assert codes(folder, strict=True) == []
    rewrite(folder / FILE, dropping(lost))
    assert (only(folder).code, lost in only(folder).keys[0]) == ("missing-keys", True)


def test_a_base_can_be_given(tmp_path, capsys):
    llama().save_pretrained(base := tmp_path / "base")
    lora().save_pretrained(folder := tmp_path / "adapter")
    rewrite(folder / FILE, dropping(".layers.1."))
    assert main(["check", str(folder)]) == 0
    assert "keys not checked: it names no base" in capsys.readouterr().out
    assert [main(["check", str(folder), f"--base={p}"]) for p in (base, base / "config.json")] == [
        1,
        1,
    ]


def test_a_half_of_the_wrong_width_contradicts_the_base(tmp_path):
    lora(pretrained(tmp_path, llama())).save_pretrained(folder := tmp_path / "adapter")
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
    rewrite(folder / FILE, lambda state: state.update({key: state[key][:8].clone()}))
    assert (only(folder).code, only(folder).keys) == ("partial-tensors", (key,))


def test_added_tokens_labels_ranks_and_data_driven_starts_are_no_fault(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForSequenceClassification
    base = auto.from_pretrained(tmp_path / "base", num_labels=5)
    base.resize_token_embeddings(71, mean_resizing=False)
    options = {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "init_lora_weights": "pissa"}
    lora(base, task_type="SEQ_CLS", **options).save_pretrained(folder := tmp_path / "adapter")
    assert codes(folder, strict=True) == []
    rewrite(folder / FILE, dropping("score"))
    assert only(folder).keys == ("base_model.model.score.weight",)


def test_an_adapter_from_before_its_base_was_rearranged(tmp_path):
    def as_in_2025(state):
        old = ("model.model.language_model.", "model.language_model.model.")
        state.update({key.replace(*old): state.pop(key) for key in list(state)})

    base = pretrained(tmp_path, build_model("gemma3"))
    lora(base, target_modules=["gate_proj"]).save_pretrained(folder := tmp_path / "adapter")
    rewrite(folder / FILE, as_in_2025)
    assert codes(folder, strict=True) == []
    rewrite(folder / FILE, dropping(".layers.1."))
    assert codes(folder) == ["missing-keys"]


def test_an_adapter_of_another_model_is_unchecked_not_broken(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    lora(build_model("opt")).save_pretrained(folder := tmp_path / "adapter")
    rewrite(folder / CONFIG, lambda c: c.update(base_model_name_or_path=str(tmp_path / "base")))
    (result,) = Checker().results(folder)
    assert (result.findings, "are not those of one on" in result.coverage.unchecked) == ([], True)


@pytest.mark.parametrize("lost", [".layers.1.", "v_proj", "layers.2.self_attn.q_proj"])
def test_without_a_base_a_gap_that_no_model_explains_shows(tmp_path, lost):
    lora(llama(num_hidden_layers=4), target_modules=["q_proj", "v_proj"]).save_pretrained(tmp_path)
    rewrite(tmp_path / FILE, dropping(lost))
    assert all(lost in key for key in only(tmp_path).keys)


EVERY = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
HYBRID = ["full_attention", "conv", "full_attention", "conv", "full_attention"]


@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        ("phi3", {}, {"target_modules": EVERY}),
        ("lfm2", {"num_hidden_layers": 5, "layer_types": HYBRID}, {}),
        ("llama", {"num_hidden_layers": 3}, {"layers_to_transform": [0, 2]}),
        ("llama", {"num_hidden_layers": 3}, {"target_modules": r".*\.[02]\.self_attn\.q_proj"}),
    ],
)
def test_without_a_base_gaps_by_design_are_sound(tmp_path, kind, config, options):
    lora(build_model(kind, **config), **options).save_pretrained(tmp_path)
    assert codes(tmp_path) == []


def test_a_pattern_for_each_of_many_layers_is_compiled_once(tmp_path, monkeypatch):
    import re

    lora(llama(num_hidden_layers=20)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / CONFIG).read_text())
    config["rank_pattern"] = {rf"layers\.{n}\.self_attn\.q_proj": 4 + (n == 19) for n in range(600)}
    (tmp_path / CONFIG).write_text(json.dumps(config))
    made, compile_ = [], re._compile
    monkeypatch.setattr(re, "_compile", lambda *args: made.append(args) or compile_(*args))
    assert all(".19." in key for key in only(tmp_path).keys)
    assert sum("q_proj" in str(args[0]) for args in made) == 600
