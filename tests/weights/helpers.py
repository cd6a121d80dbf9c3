"""Small real models, and short ways to ask what was found."""

import json

import torch
from safetensors.torch import load_file, save_file

from pytest_zero3.weights import check_weights


def codes(*args, **kwargs):
    return [finding.code for finding in check_weights(*args, **kwargs)]


def only(*args, **kwargs):
    (finding,) = check_weights(*args, **kwargs)
    return finding


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 67,
        "hidden_size": 16,
        "intermediate_size": 33,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "tie_word_embeddings": False,
    }
    return LlamaForCausalLM(LlamaConfig(**{**sizes, **config}))


def lora(model=None, **config):
    from peft import LoraConfig, get_peft_model

    config = {"r": 4, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM", **config}
    return get_peft_model(model or llama(), LoraConfig(**config))


def moved(model):
    """The model with every trainable parameter off its initial value."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return model


def rewrite(file, change):
    """Let ``change`` edit the dict in a safetensors or JSON file."""
    if file.suffix == ".json":
        content = json.loads(file.read_text())
        change(content)
        file.write_text(json.dumps(content))
    else:
        content = {key: tensor.clone() for key, tensor in load_file(file).items()}
        change(content)
        save_file(content, file)
