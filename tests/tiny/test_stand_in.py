import pytest
import torch
import transformers

from pytest_zero3.script.rank.peft import _fitting
from pytest_zero3.tiny.stand_in import StandIn


@pytest.mark.parametrize(
    ("kind", "name", "count"),
    [("qwen3_moe", "num_experts", 32), ("mixtral", "num_local_experts", 8)],
)
def test_it_has_the_real_number_of_experts_up_to_a_limit(kind, name, count):
    assert getattr(StandIn(kind).config, name) == count


def test_its_markers_for_images_have_the_real_ids():
    made = StandIn("qwen2_5_vl")
    ids = made.tokenizer({})("<|vision_start|><|image_pad|>")["input_ids"]
    assert ids == [151652, made.config.image_token_id] == [151652, 151655]
    assert made.config.text_config.vocab_size > max(ids)


@pytest.mark.parametrize("kind", ["qwen2_5_omni", "qwen3_omni_moe", "gemma4"])
def test_it_is_small_and_reads_its_own_markers(kind):
    made = StandIn(kind)
    model = getattr(transformers, made.config.architectures[0])(made.config)
    assert made.has_vision
    assert model.num_parameters() < 50_000_000
    tokenizer = made.tokenizer({})
    reader = getattr(model, "thinker", model)
    assert tokenizer(tokenizer.image_token)["input_ids"] == [reader.config.image_token_id]
    ids = torch.tensor([[4, len(tokenizer)]])  # A processor may add a token.
    assert reader(input_ids=ids).logits.isfinite().all()


@pytest.mark.parametrize("kind", ["gpt2", "codegen", "mpt"])
def test_it_has_room_for_a_long_sequence(kind):
    model = transformers.AutoModelForCausalLM.from_config(StandIn(kind).config)
    with torch.no_grad():
        assert model(torch.full([1, 2048], 5)).logits.shape[1] == 2048


def test_an_adapter_is_fitted_to_named_layers_alone():
    """A number as a target would match every block of that number too."""
    layers = {"up": torch.nn.Linear(2, 2), "merger": torch.nn.Sequential(torch.nn.Linear(2, 2))}
    assert _fitting(torch.nn.ModuleDict(layers))["target_modules"] == ["up"]


@pytest.mark.parametrize(("kind", "begins"), [("llama", True), ("gemma", True), ("qwen2", False)])
def test_a_text_begins_as_in_the_real_tokenizer(kind, begins):
    tokenizer = StandIn(kind).tokenizer({})
    assert (tokenizer("hi").input_ids[0] == tokenizer.bos_token_id) is begins
    assert len(tokenizer("hi", add_special_tokens=False).input_ids) == 2


def test_prose_has_no_unknown_token_as_scripts_pad_with_that():
    tokenizer = StandIn("llama").tokenizer({})
    assert tokenizer.unk_token_id not in tokenizer("USER: wie geht's?\n你好").input_ids
    assert tokenizer.convert_tokens_to_ids("[PAD]") == tokenizer.unk_token_id
