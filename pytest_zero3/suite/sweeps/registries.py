"""The architectures, adapter methods and trainers of the installed libraries."""

from __future__ import annotations

import dataclasses
import pkgutil
import warnings
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

#: Each table of transformers' auto classes, with ``tiny_model``'s head for it. Later ones win.
_GENERATION = {
    "CAUSAL_LM": "causal-lm",
    "IMAGE_TEXT_TO_TEXT": "image-text-to-text",
    "SEQ_TO_SEQ_CAUSAL_LM": "seq2seq-lm",
}
#: The commonest encoder, vision and audio types.
_COMMON = {
    "masked-lm": "albert bert deberta-v2 distilbert electra modernbert mpnet roberta xlm-roberta",
    "image-classifier": "beit convnext dinov2 resnet swin vit",
    "none": "audio-spectrogram-transformer clip deit siglip",
    "speech-seq2seq": "whisper",
    "ctc": "hubert wav2vec2 wavlm",
}
#: Sizes that suit a tiny model. Each method gets those that its config has.
_METHOD_OPTIONS = {
    "task_type": "CAUSAL_LM",
    **{"num_virtual_tokens": 3, "total_step": 10, "adapter_len": 3, "adapter_layers": 1},
    **{"vector_length": 4, "n_frequency": 20, "block_size": 8, "group_size": 8},
    **{"oft_block_size": 8, "boft_block_size": 4, "token_indices": [5, 7, 10]},
    **{"cpt_token_ids": [4, 5, 6], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
}
_OWN_TARGETS = ("IA3", "TRAINABLE_TOKENS", "LN_TUNING", "ADAPTION_PROMPT", "SHADOW")
_OWN_RANK = ("OFT", "ADALORA")


def architectures() -> dict[str, str]:
    """Each model type, with the head that it is tested with."""
    if not find_spec("transformers"):
        return {}
    from transformers.models.auto import modeling_auto as auto

    found = {
        kind: head
        for task, head in _GENERATION.items()
        for kind in getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    }
    common = {kind: head for head, kinds in _COMMON.items() for kind in kinds.split()}
    found |= {kind: head for kind, head in common.items() if kind in auto.MODEL_MAPPING_NAMES}
    return dict(sorted(found.items()))


def methods() -> list[str]:
    if not find_spec("peft"):
        return []
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    return sorted(getattr(each, "value", each) for each in PEFT_TYPE_TO_CONFIG_MAPPING)


def method_config(method: str, **more: Any) -> Any:
    """A config of this peft method for a tiny Llama."""
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    cls = PEFT_TYPE_TO_CONFIG_MAPPING[method]
    options = _METHOD_OPTIONS | more
    options |= {} if method in _OWN_TARGETS else {"target_modules": ["q_proj", "v_proj"]}
    options |= {} if method in _OWN_RANK else {"r": 4}
    fields = {each.name for each in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in options.items() if name in fields})


def trainers() -> dict[str, str]:
    """The name of each of trl's trainers that needs no server, with the module that has it."""
    if not find_spec("trl"):
        return {}
    found: dict[str, str] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        modules = ["trl"]
        if find_spec("trl.experimental"):
            paths = import_module("trl.experimental").__path__
            modules += [f"trl.experimental.{each.name}" for each in pkgutil.iter_modules(paths)]
        for module in modules:
            with suppress(ImportError):
                names = dir(import_module(module))
                kinds = [name.removesuffix("Trainer") for name in names if name.endswith("Trainer")]
                public = (k for k in kinds if f"{k}Config" in names and not k.startswith("_"))
                found = dict.fromkeys(public, module) | found
    return {kind: found[kind] for kind in sorted(found) if not kind.startswith(("Async", "Server"))}
