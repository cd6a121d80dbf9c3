"""The names that peft gives its tensors, in a live model and on disk.

In a live model the adapter's name follows the container's, as in ``q.lora_A.default.weight``.
peft takes it out on saving. `adapters` uses the model itself where there is one.
"""

from __future__ import annotations

import re
from functools import cache, lru_cache

#: One of the two matrices of a LoRA layer, under its saved name.
LORA_HALF = re.compile(r"(?P<layer>.+)\.lora_(?P<embedding>embedding_)?(?P<half>[AB])(\.weight)?")
#: The ends of the keys that have two or more dimensions.
MATRIX = r"lora_[AB](\.[^.]+)?\.weight|lora_embedding_[AB]|prompt_embeddings"
#: The parts of the keys that start as all zeros or all ones.
STARTS_CONSTANT = r"lora_B|lora_embedding_A|ia3_l"
#: For a ``peft_type``, what some key of every such adapter contains.
KEY_MARKERS = {"LORA": "lora_", "IA3": "ia3_"}
PROMPT = "prompt_embeddings"
#: Containers whose tensors are saved in another way than under the container's name.
MODULES_TO_SAVE, DORA_VECTOR, PROMPT_ENCODER = (
    "modules_to_save",
    "lora_magnitude_vector",
    "prompt_encoder",
)


#: An adapter's name with what goes around it. Its groups are the parts that stay. Only the usual
#: containers tell an unknown name from a module of the model.
_NAME = r"(?!weight$|bias$)[^.]+"
_ANY_ADAPTER = re.compile(
    rf"\.{MODULES_TO_SAVE}\.default(?=\.)"
    rf"|(\.{DORA_VECTOR})\.{_NAME}(?:\.weight)?$"
    rf"|(\.lora_[AB])\.{_NAME}(?=\.(?:weight|bias)$)"
    rf"|(\.(?:lora_[ABE]|lora_embedding_[AB]|ia3_l|trainable_tokens_delta))\.{_NAME}$"
)


@cache
def _this_adapter(adapter: str) -> re.Pattern[str]:
    name = re.escape(adapter)
    # A model may have a module named like its adapter, but hardly one named "default".
    follows = r"\.|$" if adapter == "default" else r"(?:\.[^.]+)?$"
    return re.compile(
        rf"\.{MODULES_TO_SAVE}\.{name}(?=\.)"
        rf"|(\.{DORA_VECTOR})\.{name}(?:\.weight)?$"
        rf"|(\.[^.]+)\.{name}(?={follows})"
    )


@lru_cache(maxsize=4096)  # The checkpoints of a run have the same keys.
def saved_name(key: str, adapter: str | None = None) -> str:
    """The key without the name of this adapter, or of any. Other keys stay as they are."""
    pattern = _this_adapter(adapter) if adapter else _ANY_ADAPTER
    return pattern.sub(lambda match: "".join(match.groups("")), key)


def adapter_in(key: str) -> str | None:
    """The name of the adapter that a live key belongs to, where its container shows that."""
    if match := re.search(rf"(?:^|\.)(?:{MODULES_TO_SAVE}|{PROMPT_ENCODER})\.([^.]+)\.", key):
        return match[1]
    if match := _ANY_ADAPTER.search(key):
        return match[0].split(".")[2]
    return "default" if saved_name(key, "default") != key else None


def other_half(match: re.Match[str]) -> str:
    """The key of B for a match of `LORA_HALF` on A, and the other way round."""
    key, place = match[0], match.start("half")
    return key[:place] + {"A": "B", "B": "A"}[match["half"]] + key[place + 1 :]


def rank_axis(key: str) -> int | None:
    """The axis that is as long as the rank, for a matrix of LoRA or AdaLoRA, saved or live."""
    match = re.search(r"\.lora_(embedding_)?([ABE])(\.(?!bias)[^.]+)?(\.weight)?$", key)
    return int(match[2] == "B") if match else None


def is_ia3(key: str) -> bool:
    return key.endswith(".ia3_l")


def looks_like_lora(key: str) -> bool:
    """Also true for the LoRA layers that scripts write for themselves."""
    return "lora" in key
