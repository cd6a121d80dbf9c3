"""A tokenizer of single characters."""

from __future__ import annotations

import string
from collections.abc import Mapping
from typing import Any

from pytest_zero3 import libraries

PAD, EOS, BOS, UNK = range(4)
#: 67 entries: a prime, so no world size divides it.
VOCABULARY = ("<pad>", "<eos>", "<bos>", "<unk>", " ", *string.ascii_letters, *string.digits)

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def build_tokenizer() -> Any:
    return tokenizer_with({}, {}, other=VOCABULARY[UNK])


def tokenizer_with(
    markers: Mapping[str, int], options: Mapping[str, Any], size: int = 0, other: str = " "
) -> Any:
    """``markers`` are special tokens, with their ids. ``options`` are ``from_pretrained``'s.

    Any character that it lacks is read as ``other``. A real tokenizer knows them all, so scripts
    pad with its unknown token.
    """
    libraries.require("tiny_tokenizer", "transformers")
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    named = dict(enumerate(VOCABULARY)) | {number: text for text, number in markers.items()}
    ids = {named.get(n, f"<{n}>"): n for n in range(max(max(named) + 1, size))}
    backend = Tokenizer(models.BPE(ids, merges=[], unk_token=other))
    # Before tokenizers 0.13.3, this is the decoder that joins tokens as they are.
    backend.decoder = decoders.Fuse() if hasattr(decoders, "Fuse") else decoders.BPEDecoder()
    backend.add_special_tokens(list(markers))
    defaults = {
        "pad_token": named[PAD],
        "eos_token": VOCABULARY[EOS],
        "bos_token": VOCABULARY[BOS],
        "unk_token": VOCABULARY[UNK],
        "chat_template": _CHAT_TEMPLATE,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": 128,
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{**defaults, **options})


def add_to_texts(tokenizer: Any, token: int) -> None:
    """Have it begin each text with `BOS`, as Llama's does, or end each with `EOS`, as T5's does."""
    from tokenizers.processors import TemplateProcessing

    name = VOCABULARY[token]
    form = f"{name} $A" if token == BOS else f"$A {name}"
    pair = f"{form} {form.replace('$A', '$B')}"
    adding = TemplateProcessing(single=form, pair=pair, special_tokens=[(name, token)])
    tokenizer.backend_tokenizer.post_processor = adding
