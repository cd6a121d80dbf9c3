"""The config, tokenizer and processor that stand in for a published model's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_zero3.tiny import processors
from pytest_zero3.tiny.models import small_config, usual_class
from pytest_zero3.tiny.pipelines import Encoder
from pytest_zero3.tiny.quirks import required
from pytest_zero3.tiny.sizes import EXPERTS, MOST_EXPERTS
from pytest_zero3.tiny.tokenizer import BOS, EOS, PAD, VOCABULARY, add_to_texts, tokenizer_with

#: Long enough for prose, which the tokenizer takes a character at a time.
_POSITIONS = 4096
_TEXT_POSITIONS = ("max_position_embeddings", "original_max_position_embeddings", "max_seq_len")
_MEDIA_POSITIONS = {
    "vision_config": "position_embedding_size",
    "audio_config": "max_source_positions",
}
#: The special tokens of each family. Frameworks take them for granted, and scripts pad with one
#: so that the embeddings need not grow.
_MARKERS = {
    "qwen": ("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    "llama4": ("<|eot|>", "<|eom|>", "<|header_start|>", "<|header_end|>"),
    "llama": (
        "<|eot_id|>",
        "<|eom_id|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        *("<|begin_of_text|>", "<|end_of_text|>", "<|finetune_right_pad_id|>", "<|python_tag|>"),
        *("<|reserved_special_token_0|>", "<|reserved_special_token_250|>", "<s>", "</s>"),
    ),
    **dict.fromkeys(("mistral", "mixtral"), ("<s>", "</s>", "[INST]", "[/INST]")),
    **dict.fromkeys(("gpt2", "gptj", "gpt_neo", "falcon"), ("<|endoftext|>",)),
    "internvl": ("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "phi": ("<|end|>", "<|user|>", "<|assistant|>", "<|endoftext|>"),
}
#: Their published tokenizers have no pad token, so scripts add one and resize the embeddings.
_UNPADDED = ("llama", "mistral", "mixtral", "gpt2", "gptj", "gpt_neo", "gpt_neox", "falcon", "phi")
#: Their tokenizers begin each text with a token, which scripts count on as they mask a prompt.
_BEGUN = ("llama", "mistral", "mixtral", "gemma", "gemma2", "opt")
#: Their published configs have the text model's settings at the top, where some releases look.
_FLAT = ("qwen2_vl", "qwen2_5_vl")
#: Qwen's embeddings have more rows than tokens, so scripts add tokens without resizing them. Some
#: processors do that too.
_SPARE_ROWS = 32


def _keep_experts(config: Any, real: Any) -> None:
    parts = map(processors.core, (config, real))
    small, usual = (getattr(each, "text_config", None) or each for each in parts)
    for name in EXPERTS.split():
        if type(count := vars(usual).get(name)) is int and count > 1:
            setattr(small, name, min(count, MOST_EXPERTS))


def _no_files(*args: object, **kwargs: object) -> tuple[str, ...]:
    """A fast tokenizer has no vocabulary file of its own, and would raise."""
    return ()


class StandIn:
    def __init__(self, kind: str, *, is_foreign: bool = False) -> None:
        """``is_foreign`` says that the real model is of another family, with other markers."""
        self.config = config = small_config(kind, {}, even=True)
        config.architectures = list(filter(None, [usual_class(config)])) or None
        real = type(config)(**required(kind))
        _keep_experts(config, real)
        self._begins_texts, self._ends_texts = kind in _BEGUN and not is_foreign, False
        self.has_vision = processors.has_vision(config)
        self._media = processors.add_markers(config, real) if self.has_vision else {}
        chat = next((each for family, each in _MARKERS.items() if kind.startswith(family)), ())
        self._markers = {text: place for place, text in enumerate(chat, len(VOCABULARY))}
        self._markers |= self._media.values()
        for name, marker in processors.UNNUMBERED.get(kind, {}).items():
            self._name(name, marker, self._next_id())
        for name in processors.unnumbered(config) if self.has_vision else ():
            self._teach(name, processors.spelling(kind, name))
            setattr(processors.core(config), f"{name}_token_id", self._media[name][1])
        if kind == "idefics2":  # Its processor fails on a tokenizer that names its markers.
            self._media = {}
        #: If so, its pad token is one that no script adds, and adding any other makes it grow.
        self.is_unpadded = kind in _UNPADDED
        self._markers |= {"<blank>": PAD} if self.is_unpadded else {}
        rows = self._next_id()
        rows += _SPARE_ROWS * (kind.startswith("qwen") or self.has_vision or is_foreign)
        for part in (config, getattr(processors.core(config), "text_config", None)):
            for field in _TEXT_POSITIONS:
                # XLNet has no limit, and refuses one.
                if hasattr(part, field) and getattr(part, field) != -1:
                    setattr(part, field, _POSITIONS)
            for field in ("vocab_size", "vocab_size_per_layer_input"):
                if part is not None and vars(part).get(field) == len(VOCABULARY):
                    setattr(part, field, rows)
        for name, field in _MEDIA_POSITIONS.items():
            if hasattr(part := getattr(processors.core(config), name, None), field):
                setattr(part, field, _POSITIONS)
        if kind in _FLAT and (text := getattr(config, "text_config", None)):
            vars(config).update(vocab_size=text.vocab_size, hidden_size=text.hidden_size)

    def add_score_head(self) -> None:
        """Make it a classifier with one label, if its type has such a class."""
        from transformers.models.auto import modeling_auto as auto

        classes = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        if name := classes.get(self.config.model_type):
            self.config.architectures, self.config.num_labels = [name], 1

    def encode_prompts(self, encoder: Encoder) -> None:
        """Make it the text encoder of a pipeline."""
        self.config.architectures, self._ends_texts = [encoder.cls], True
        text = getattr(self.config, "text_config", None) or self.config
        if hasattr(text, "projection_dim"):
            text.projection_dim = text.hidden_size
        if encoder.layers:
            text.num_hidden_layers = encoder.layers
            if kinds := getattr(text, "layer_types", None):
                text.layer_types = kinds[:1] * encoder.layers

    def name_labels(self, labels: Sequence[str]) -> None:
        self.config.id2label = dict(enumerate(labels))
        self.config.label2id = {name: number for number, name in enumerate(labels)}

    def keep_vocabulary(self) -> None:
        """Give it as many embeddings as its type has by default."""
        self.config.vocab_size = type(self.config)(**required(self.config.model_type)).vocab_size

    def tie(self) -> None:
        for part in filter(None, [self.config, getattr(self.config, "text_config", None)]):
            part.tie_word_embeddings = True

    def tokenizer(self, options: Mapping[str, Any], size: int = 0) -> Any:
        """``options`` are those of ``from_pretrained``. Unused tokens fill it up to ``size``."""
        made = tokenizer_with(self._markers, options, size)
        made.save_vocabulary = _no_files
        if self._ends_texts:  # A pipeline also encodes the empty prompt.
            add_to_texts(made, EOS)
            vars(made)["added_tokens_encoder"] = {}  # Before 4.34, only slow ones have it.
        elif self._begins_texts:
            add_to_texts(made, BOS)
            vars(made)["legacy"] = True  # A special token changes nothing in the text after it.
        # Those of tokenizers with code of their own, such as the first Qwen's.
        vars(made).update(dict.fromkeys(("eod_id", "im_end_id"), EOS), im_start_id=BOS)
        for name, (text, number) in self._media.items():
            for each in (name, name.replace("_start", "_bos").replace("_end", "_eos")):
                vars(made).update({f"{each}_token": text, f"{each}_token_id": number})
        return made

    def processor(self, options: Mapping[str, Any]) -> Any:
        """It is built until it has every marker that it asks the tokenizer for, or spells."""
        taught: set[str] = set()
        while True:
            try:
                made = processors.build_processor(self.config, self.tokenizer(options))
                wanted = processors.spelt_by(made).items()
                new = {k: v for k, v in wanted if v not in self._markers and k not in taught}
            except (AttributeError, ValueError) as error:
                if not (name := processors.asked_for(error)) or name in taught:
                    raise
                new = {name: processors.spelling(self.config.model_type, name)}
            if not new:
                return made
            for name, text in new.items():
                self._teach(name, text)
            taught |= new.keys()

    def _teach(self, name: str, text: str) -> None:
        """A marker keeps the id that the config has for it. A new one takes a spare row."""
        old, number = self._media.get(name, (text, self._next_id()))
        self._markers.pop(old, None)
        self._name(name, text, number)

    def _name(self, name: str, text: str, number: int) -> None:
        """``number`` is for a text that is no marker yet."""
        self._media[name] = text, self._markers.setdefault(text, number)

    def _next_id(self) -> int:
        return max([len(VOCABULARY) - 1, *self._markers.values()]) + 1
