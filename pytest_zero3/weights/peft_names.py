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


@cache
def _adapter_name(adapter: str | None) -> re.Pattern[str]:
    """Matches an adapter's name with what goes around it. Its groups are the parts that stay."""
    name = re.escape(adapter) if adapter else r"(?!weight$|bias$)[^.]+"
    # Without a name to look for, only the usual containers tell it from a module of the model.
    layers = r"lora_\w+" if adapter else r"lora_[AB]"
    tensors = r"lora_\w+" if adapter else r"lora_[ABE]|lora_embedding_[AB]"
    follows = r"\." if adapter else r"\.(?:weight|bias)$"
    return re.compile(
        rf"\.{MODULES_TO_SAVE}\.{re.escape(adapter or 'default')}(?=\.)"
        rf"|(\.{DORA_VECTOR})\.{name}(?:\.weight)?$"
        rf"|(\.{layers})\.{name}(?={follows})"
        rf"|(\.(?:{tensors}|ia3_l|trainable_tokens_delta))\.{name}$"
    )


@lru_cache(maxsize=4096)  # The checkpoints of a run have the same keys.
def saved_name(key: str, adapter: str | None = None) -> str:
    """The key without the name of this adapter, or of any. Other keys stay as they are."""
    return _adapter_name(adapter).sub(lambda match: "".join(match.groups("")), key)


def other_half(match: re.Match[str]) -> str:
    """The key of B for a match of `LORA_HALF` on A, and the other way round."""
    key, place = match[0], match.start("half")
    return key[:place] + {"A": "B", "B": "A"}[match["half"]] + key[place + 1 :]


def rank_axis(key: str) -> int | None:
    """The axis that is as long as the rank, for a matrix of LoRA or AdaLoRA."""
    match = re.search(r"\.lora_(embedding_)?([ABE])(\.weight)?$", key)
    return int(match[2] == "B") if match else None


def is_ia3(key: str) -> bool:
    return key.endswith(".ia3_l")


def looks_like_lora(key: str) -> bool:
    """Also true for the LoRA layers that scripts write for themselves."""
    return "lora" in key
