import pytest

from pytest_zero3 import Zero3Error

TYPES = ["gpt2", "llama", "qwen2", "phi3", "gemma3_text", "bert", "t5", "bart", "opt", "mistral"]
EVEN_TYPES = ["qwen3_moe", "mixtral", "gpt_neox", "falcon"]


@pytest.mark.parametrize("model_type", TYPES + EVEN_TYPES)
def test_a_model_is_tiny_needs_padding_and_reads_the_tokenizers_ids(
    tiny_model, tiny_tokenizer, model_type
):
    model = tiny_model(model_type)
    sizes = [parameter.numel() for parameter in model.parameters()]
    assert model.config.model_type == model_type
    assert sum(sizes) < 100_000
    for world_size in (2, 3, 4) if model_type in TYPES else (3,):
        assert any(size % world_size for size in sizes)
    batch = tiny_tokenizer(["Any text, really!"], return_tensors="pt")
    output = model(**batch, labels=batch["input_ids"])
    assert output.loss.isfinite()
    assert output.logits.shape[-1] == len(tiny_tokenizer)


def test_models_are_seeded_and_leave_the_generator_alone(tiny_model):
    import torch

    state = torch.get_rng_state()
    first, again, other = (tiny_model("gpt2", seed=seed).lm_head.weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_the_config_can_be_overridden_by_its_common_names(tiny_model, model_type):
    import torch

    model = tiny_model(model_type, hidden_size=16, num_hidden_layers=1, vocab_size=11)
    assert model.lm_head.weight.shape == (11, 16)
    assert model(torch.tensor([[1, 2]])).logits.shape == (1, 2, 11)


def test_heads(tiny_model):
    assert tiny_model("bert", head="classifier", num_labels=3).classifier.out_features == 3
    with pytest.raises(Zero3Error, match="no head 'tail'; use one of causal-lm"):
        tiny_model("bert", head="tail")


def test_an_unknown_type_gets_a_guess(tiny_model):
    with pytest.raises(Zero3Error, match=r"no model type 'lama'.* such as llama"):
        tiny_model("lama")


def test_the_tokenizer_round_trips(tiny_tokenizer):
    assert tiny_tokenizer.decode(tiny_tokenizer("Hello world 42")["input_ids"]) == "Hello world 42"
