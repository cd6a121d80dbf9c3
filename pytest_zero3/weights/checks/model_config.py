"""Shapes and keys against ``config.json`` for ``--quick``, and where transformers cannot be asked.

Architectures reuse names for different things, so each rule is held to the models it is true of.
"""

from __future__ import annotations

import re
from typing import Any

from pytest_zero3.weights.base import Weights
from pytest_zero3.weights.checks.shapes import mismatch
from pytest_zero3.weights.checks.structure import quantized_keys
from pytest_zero3.weights.findings import CONFIG_NEEDS, Finding, Tally, finding

Shapes = dict[str, tuple[int, ...]]

_LLAMA_LIKE = {
    "cohere", "gemma", "gemma2", "gemma3_text", "granite", "llama", "ministral", "mistral",
    "olmo", "olmo2", "qwen2", "qwen3", "smollm3", "stablelm",
}  # fmt: skip
_LAYER = re.compile(
    r"(?:(?:model|transformer|gpt_neox|bert|roberta)\.)?(?:encoder\.)?"
    r"(?:layers|layer|h)\.(\d{1,6})\."
)
_VOCABULARY = re.compile(
    r"((model|transformer|gpt_neox|bert|roberta)\.)?"
    r"(embed_tokens|wte|embed_in|embeddings\.word_embeddings|shared|lm_head|embed_out)\.weight"
)
_COUNTED = _LLAMA_LIKE | {
    "bert", "bloom", "falcon", "gpt2", "gpt_neox", "gptj", "mixtral", "phi", "phi3", "qwen2_moe",
    "qwen3_moe", "roberta",
}  # fmt: skip


def _prefix_in_use(weights: Weights, prefix: str) -> str:
    return prefix if any(key.startswith(prefix) for key in weights) else ""


def number(config: dict[str, Any], *names: str) -> int:
    """The first of these settings that is a positive whole number, however written, or 0."""
    wholes = (re.fullmatch(r"([1-9][0-9]{0,17})(\.0)?", str(config.get(name))) for name in names)
    return next((int(match[1]) for match in wholes if match), 0)


def check_model_config(weights: Weights) -> list[Finding]:
    config = weights.config
    if not config or not isinstance(config.get("model_type"), str):
        return []
    kind = config["model_type"]
    present = {int(match[1]) for key in weights if (match := _LAYER.match(key))}
    layers = number(config, "num_hidden_layers", "n_layer")
    layers = layers if kind in _COUNTED and present and layers < 10_000 else 0
    shapes: Shapes = {}
    if layers and kind in _LLAMA_LIKE:
        shapes = _llama(config, layers, _prefix_in_use(weights, "model."))
    elif layers and kind == "gpt2":
        prefix = _prefix_in_use(weights, "transformer.")
        shapes = _gpt2(config, layers, prefix)

    tally = Tally()
    packed = quantized_keys(weights)
    is_quantized = bool(config.get("quantization_config") or config.get("quantization"))
    vocabulary, hidden = (
        number(config, "vocab_size"),
        number(config, "hidden_size", "n_embd", "d_model"),
    )
    for key, spec in weights.specs.items():
        expected = shapes.get(key)
        if _VOCABULARY.fullmatch(key) and kind in _COUNTED | {"t5", "bart"}:
            expected = (vocabulary, hidden)
            if isinstance(stated := config.get("vocab_size"), int) and stated <= 0:
                said = f"a vocabulary of {stated} by config.json"
                tally.add("config-mismatch", key, expected=said, found=spec.dims)
        elif expected is None and kind in _COUNTED and key.endswith("input_layernorm.weight"):
            expected = (hidden,)
        if expected and all(expected) and spec.shape != expected and key not in packed:
            code = mismatch(spec, expected) or "config-mismatch"
            tally.add(code, key, expected=f"{list(expected)} by config.json", found=spec.dims)
        match = _LAYER.match(key)
        if layers and match and int(match[1]) >= layers:
            message = f"there are layers beyond the {layers} of config.json"
            tally.add("config-mismatch", key, message)

    findings = tally.findings()
    absent = [key for key in shapes if key not in weights]
    if is_quantized:  # Quantizers rename what they pack.
        absent = []
    elif kind in _COUNTED and layers and _needs_head(config):
        head = "embed_out.weight" if kind == "gpt_neox" else "lm_head.weight"
        absent += [] if head in weights or "lm_head.weight" in weights else [head]
    elif "lm_head.weight" in weights:  # Either name of a tied pair may be the one kept.
        absent = [key for key in absent if not _VOCABULARY.fullmatch(key)]
    if absent:
        findings.append(finding("missing-keys", CONFIG_NEEDS, keys=absent))
    elif gaps := sorted(set(range(layers)) - present):
        found = f"{len(present)}, without layer {gaps[0]}"
        message = "layers that config.json needs are missing"
        findings.append(finding("missing-keys", message, expected=f"{layers} layers", found=found))
    return findings


def _needs_head(config: dict[str, Any]) -> bool:
    is_decoder = config["model_type"] not in ("bert", "roberta")
    has_head = re.search("ForCausalLM|LMHeadModel", str(config.get("architectures")))
    return is_decoder and bool(has_head) and config.get("tie_word_embeddings") is False


def _llama(config: dict[str, Any], layers: int, prefix: str) -> Shapes:
    hidden, inner = number(config, "hidden_size"), number(config, "intermediate_size")
    heads = number(config, "num_attention_heads")
    head = number(config, "head_dim") or (heads and hidden // heads)
    queries, keys = heads * head, (number(config, "num_key_value_heads") or heads) * head
    each = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes: Shapes = {f"{prefix}embed_tokens.weight": (number(config, "vocab_size"), hidden)}
    norms = {"olmo": [], "olmo2": ["post_attention"], "cohere": ["input"], "stablelm": ["input"]}
    names = norms.get(config["model_type"], ["input", "post_attention"])
    for layer in range(layers):
        shapes.update({f"{prefix}layers.{layer}.{name}.weight": each[name] for name in each})
        shapes.update({f"{prefix}layers.{layer}.{n}_layernorm.weight": (hidden,) for n in names})
    if names:
        shapes[f"{prefix}norm.weight"] = (hidden,)
    return shapes


def _gpt2(config: dict[str, Any], layers: int, prefix: str) -> Shapes:
    hidden = number(config, "n_embd")
    inner = number(config, "n_inner") or 4 * hidden
    each = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    modules = {f"h.{layer}.{name}": each[name] for layer in range(layers) for name in each}
    shapes: Shapes = {
        f"{prefix}wte.weight": (number(config, "vocab_size"), hidden),
        f"{prefix}wpe.weight": (number(config, "n_positions"), hidden),
    }
    for name, shape in {**modules, "ln_f": (hidden,)}.items():
        shapes[f"{prefix}{name}.weight"] = shape
        shapes[f"{prefix}{name}.bias"] = shape[-1:]
    return shapes
