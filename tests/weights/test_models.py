"""Folders that transformers saved: configs, shards, tied and quantized weights."""

import codecs
import json

import pytest
import torch
import transformers

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights import (
    assert_full_shapes,
    assert_same_weights,
    check_weights,
    count_parameters,
    snapshot,
)
from tests.weights.helpers import codes, llama, only, rewrite

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"
SIZES = {
    "vocab_size": 67,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "gemma2", "olmo2", "bloom", "bert"])
def test_what_transformers_saves_is_sound(kind, tied, tmp_path):
    more = {} if kind in ("gpt2", "bloom") else {"intermediate_size": 33, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=tied, **SIZES, **more)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, part in {"whole": model, "headless": model.base_model}.items():
        part.save_pretrained(tmp_path / name)
        assert check_weights(tmp_path / name, values=True) == []
        assert_same_weights(tmp_path / name, part)


@pytest.mark.parametrize(
    ("setting", "code", "key"),
    [
        ({"vocab_size": 64}, "config-mismatch", "lm_head.weight"),
        ({"intermediate_size": 32}, "config-mismatch", UP),
        ({"num_hidden_layers": 1}, "config-mismatch", UP),
        ({"num_hidden_layers": 3}, "missing-keys", "model.layers.2.mlp.up_proj.weight"),
    ],
)
def test_weights_that_contradict_the_config(tmp_path, setting, code, key):
    model = llama()
    model.save_pretrained(tmp_path)
    rewrite(tmp_path / "config.json", lambda config: config.update(setting))
    for finding in (only(tmp_path), only(tmp_path, model)):
        assert finding.code == code
        assert key in finding.keys


@pytest.mark.parametrize(
    ("key", "change", "code"),
    [
        (UP, lambda t: t.new_empty(0), "empty-tensors"),
        (UP, lambda t: t.flatten()[:264], "partial-tensors"),
        (UP, lambda t: t[:17], "partial-tensors"),
        ("model.norm.weight", lambda t: t[:8], "partial-tensors"),
        (UP, lambda t: t.T, "config-mismatch"),
        (UP, None, "missing-keys"),
        ("lm_head.weight", None, "missing-keys"),
    ],
)
def test_one_bad_tensor_is_one_finding(tmp_path, key, change, code):
    def edit(state):
        tensor = state.pop(key)
        if change:
            state[key] = change(tensor).contiguous()

    llama().save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", edit)
    finding = only(tmp_path)
    assert (finding.code, finding.keys) == (code, (key,))


def test_a_tied_name_may_be_absent_from_safetensors_whose_config_ties_it(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    truth = snapshot(model)
    for reference in (truth, model.state_dict(), dict(truth)):
        assert_same_weights(tmp_path, reference)
        assert_same_weights(reference, tmp_path)

    rewrite(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=False))
    assert only(tmp_path, truth).keys == ("lm_head.weight",)
    (tmp_path / "config.json").unlink()
    assert "tied" in only(tmp_path, truth).message


def test_a_torch_file_must_hold_both_tied_names(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    torch.save(dict(model.named_parameters()), tmp_path / "pytorch_model.bin")
    finding = only(tmp_path, model)
    assert (finding.code, finding.keys) == ("missing-keys", ("lm_head.weight",))


def test_a_config_that_ties_does_not_excuse_losing_an_untied_head(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    rewrite(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=True))
    rewrite(tmp_path / "model.safetensors", lambda state: state.pop("lm_head.weight"))
    assert only(tmp_path, model).keys == ("lm_head.weight",)
    assert only(tmp_path, model.state_dict()).keys == ("lm_head.weight",)


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
        {"load_in_8bit": True},
    ],
)
def test_quantized_weights_are_sound(tmp_path, options):
    llama(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base",
        quantization_config=transformers.BitsAndBytesConfig(**options),
        device_map="cpu",
    )
    model.save_pretrained(tmp_path / "packed")
    assert check_weights(tmp_path / "packed", values=True) == []
    assert_same_weights(tmp_path / "packed", model)
    assert count_parameters(model) == llama(hidden_size=64, intermediate_size=128).num_parameters()


@pytest.fixture
def shards(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="10KB")
    return sorted(tmp_path.glob("model-*"))


def test_the_folder_the_index_and_any_shard_are_the_same_weights(shards, tmp_path):
    assert len(shards) > 2
    for path in (tmp_path, tmp_path / INDEX, shards[1]):
        assert_same_weights(path, llama())


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (None, "missing-file"),
        (b"", "damaged-file"),
        (b"<!DOCTYPE html><html>Not found</html>", "damaged-file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "lfs-pointer"),
    ],
)
@pytest.mark.parametrize("victim", ["shard", "index"])
def test_a_bad_shard_or_index_is_named(shards, tmp_path, victim, content, code):
    file = shards[1] if victim == "shard" else tmp_path / INDEX
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    finding = only(tmp_path)
    assert (finding.code, finding.path) == (code, str(file))


@pytest.mark.parametrize(
    "change",
    [
        lambda listed: listed.pop(UP),
        lambda listed: listed.update(ghost=listed[UP]),
        lambda listed: listed.update({UP: listed["model.embed_tokens.weight"]}),
    ],
)
def test_an_index_that_disagrees_with_its_shards(shards, tmp_path, change):
    rewrite(tmp_path / INDEX, lambda index: change(index["weight_map"]))
    findings = check_weights(tmp_path)
    assert {finding.code for finding in findings} == {"index-mismatch"}
    assert {finding.keys for finding in findings} <= {(UP,), ("ghost",)}


def test_an_index_that_forgets_a_whole_shard(shards, tmp_path):
    (tmp_path / "config.json").unlink()
    listed = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    kept = {key: file for key, file in listed.items() if file != shards[-1].name}
    rewrite(tmp_path / INDEX, lambda index: index.update(weight_map=kept))
    assert shards[-1].name in only(tmp_path).message


@pytest.mark.parametrize("target", ["../model.safetensors", "/model.safetensors"])
def test_an_index_may_not_point_outside_its_folder(shards, tmp_path, target):
    rewrite(tmp_path / INDEX, lambda index: index["weight_map"].update({UP: target}))
    with pytest.raises(Zero3Error, match="points outside its folder"):
        assert_full_shapes(tmp_path)


def test_shards_may_be_links_as_in_a_hub_cache(shards, tmp_path, tmp_path_factory):
    blobs = tmp_path_factory.mktemp("blobs")
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(blobs / str(number)))
    assert_same_weights(tmp_path, llama())
    (blobs / "0").unlink()
    assert only(tmp_path).found == "a broken link"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_json_that_transformers_cannot_read_is_broken(shards, tmp_path, encoding, name):
    text = (tmp_path / name).read_text().replace("\n", "\r\n")
    (tmp_path / name).write_bytes(text.encode())
    assert codes(tmp_path) == []
    (tmp_path / name).write_bytes(codecs.encode(text, encoding))
    (finding,) = (each for each in check_weights(tmp_path) if each.path == str(tmp_path / name))
    assert finding.code == "damaged-file"
    assert "utf-8" in finding.found.lower()


def test_a_broken_config_is_a_finding(tmp_path):
    llama().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"vocab_size": ')
    finding = only(tmp_path)
    assert (finding.code, finding.path) == ("damaged-file", str(tmp_path / "config.json"))
