"""The files from which transformers loads a speech model's feature extractor and tokenizer."""

from __future__ import annotations

import json
import string
from pathlib import Path
from typing import Any

RATE = 16_000
_WAVEFORM_TYPES = ("wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio")
_END, _START = "<|endoftext|>", "<|startoftranscript|>"
_TASKS = ("translate", "transcribe")
_MARKERS = ("startoflm", "startofprev", "nocaptions", "notimestamps")
#: Whisper's extractor pads every sound to 30 s, and its encoder takes no other length.
_WHISPER = {"num_mel_bins": 80, "max_source_positions": 1500, "max_target_positions": 448}


def is_for_speech(kind: str) -> bool:
    return kind == "whisper" or kind in _WAVEFORM_TYPES


def write_files(config: Any, folder: Path) -> None:
    """``config`` is fitted to them."""
    files = _for_whisper(config) if config.model_type == "whisper" else _for_waveforms(config)
    for name, values in files.items():
        (folder / name).write_text(values if isinstance(values, str) else json.dumps(values))


def _for_waveforms(config: Any) -> dict[str, Any]:
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_letters, *string.digits]
    config.update({"vocab_size": len(tokens), "bos_token_id": 1, "eos_token_id": 2})
    named = {"processor_class": "Wav2Vec2Processor"}
    return {
        "vocab.json": {token: number for number, token in enumerate(tokens)},
        "tokenizer_config.json": named | {"tokenizer_class": "Wav2Vec2CTCTokenizer"},
        "preprocessor_config.json": named | {"feature_extractor_type": "Wav2Vec2FeatureExtractor"},
    }


def _for_whisper(config: Any) -> dict[str, Any]:
    """Its tokenizer finds a language's token by its distance from the start token."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    languages = [f"<|{each}|>" for each in LANGUAGES]
    special = [_START, *languages, *(f"<|{each}|>" for each in (*_TASKS, *_MARKERS))]
    ids = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), _END, *special])}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids[_END])
    tokens["decoder_start_token_id"] = ids[_START]
    config.update(_WHISPER | tokens | {"vocab_size": len(ids), "begin_suppress_tokens": None})
    named = {"processor_class": "WhisperProcessor"}
    return {
        "vocab.json": ids,
        "merges.txt": "#version: 0.2\n",
        "normalizer.json": {},
        "tokenizer_config.json": named
        | {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": special}
        | dict.fromkeys(("pad_token", "bos_token", "eos_token", "unk_token"), _END),
        "preprocessor_config.json": named | {"feature_extractor_type": "WhisperFeatureExtractor"},
        "generation_config.json": tokens
        | {
            "is_multilingual": True,
            "lang_to_id": {each: ids[each] for each in languages},
            "task_to_id": {each: ids[f"<|{each}|>"] for each in _TASKS},
            "no_timestamps_token_id": ids["<|notimestamps|>"],
            "max_length": _WHISPER["max_target_positions"],
        },
    }
