"""The configs and the tokenizer that go with some weights: those given, else those beside them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_zero3.weights.base_config import find_config, json_object
from pytest_zero3.weights.formats.files import refuse, unreadable

ADAPTER_CONFIG, MODEL_CONFIG = "adapter_config.json", "config.json"
_COMPANION = re.compile(
    r"tokenizer.*|(source|target)\.spm|.+\.(model|tiktoken)|(.+[-_])?vocab(\..+|ulary\..+)"
    r"|merges\.txt|bpe\.codes|(special_tokens_map|added_tokens|normalizer|tekken)\.json"
    r"|chat_template\..+|(generation|(\w+_)?(pre)?processor|\w+_tokenizer)_config\.json"
)
_TEMPLATES = "additional_chat_templates"


@dataclass(frozen=True)
class Config:
    path: Path
    values: dict[str, Any]

    def text(self) -> bytes:
        """As plain UTF-8, which is all that the libraries read."""
        return (json.dumps(self.values, indent=2) + "\n").encode()


@dataclass
class Beside:
    model: Config | None = None
    #: By the adapter's name. The one whose name nobody has said is under "".
    adapters: dict[str, Config] = field(default_factory=dict)
    #: The folders that may hold a tokenizer, the most trusted first.
    folders: list[Path] = field(default_factory=list)

    def add(self, file: Path, name: str, *, is_given: bool) -> None:
        config = Config(file, json_object(file))
        if "peft_type" in config.values:
            for key in ("r", "lora_alpha", "lora_dropout"):
                if not isinstance(value := config.values.get(key, 0), int | float):
                    raise refuse(file, f"{key} is {value!r:.80}; write a number, without quotes")
            self.adapters.setdefault(name, config)
        elif "model_type" in config.values or "_class_name" in config.values:
            self.model = self.model or config
        elif is_given:
            problem = "it has neither a peft_type nor a model_type"
            raise refuse(file, f"{problem}; give an {ADAPTER_CONFIG} or a model's {MODEL_CONFIG}")

    def add_folder(self, folder: Path, name: str, *, is_given: bool) -> bool:
        """Take the configs that are still wanted from a folder. Says whether it has any."""
        files = {folder / ADAPTER_CONFIG: name, folder / MODEL_CONFIG: name}
        files |= {
            each: each.parent.name
            for each in sorted(folder.glob(f"*/{ADAPTER_CONFIG}"))
            if not re.match(r"\.|(tmp-)?checkpoint-|rescued", each.parent.name)
        }
        present = [file for file in files if os.path.lexists(file)]
        for file in present:
            is_model = file.name == MODEL_CONFIG
            if not (self.model if is_model else files[file] in self.adapters):
                self.add(file, files[file], is_given=is_given)
        self.folders.append(folder)
        return bool(present)

    def companions(self) -> dict[Path, bytes]:
        """The tokenizer's and the processor's files, and remote code, which is copied unread."""
        found: dict[Path, bytes] = {}
        try:
            for folder in self.folders:
                names = [name for name in sorted(os.listdir(folder)) if _COMPANION.fullmatch(name)]
                # Two tokenizers are never mixed.
                if any(name.name != "generation_config.json" for name in found):
                    names = [name for name in names if name == "generation_config.json"]
                files = [folder / name for name in names]
                files += sorted(folder.glob(f"{_TEMPLATES}/*")) if names[1:] else []
                for file in filter(Path.is_file, files):
                    found.setdefault(file.relative_to(folder), file.read_bytes())
            if self.model and self.model.values.get("auto_map"):
                for file in self.model.path.parent.glob("*.py"):
                    if file.name != "zero_to_fp32.py":
                        found[Path(file.name)] = file.read_bytes()
        except OSError as error:
            raise unreadable(error.filename, error) from None
        return found


def gather(folder: Path, given: Sequence[str]) -> Beside:
    """``given`` are the user's ``[NAME=]PATH``, which take the place of what is in the folder."""
    beside = Beside()
    for text in given:
        name, place = "", text
        if "=" in text and not os.path.exists(text):
            name, _, place = text.partition("=")
        path = Path(place).expanduser()
        if path.is_file():
            beside.add(path, name, is_given=True)
            beside.folders.append(path.parent)
        elif not (path.is_dir() and beside.add_folder(path, name, is_given=True)):
            if not (cached := find_config(place)):
                problem = f"no {ADAPTER_CONFIG} or {MODEL_CONFIG} is there"
                raise refuse(place, f"{problem}; give the file, its folder, or a cached Hub model")
            beside.add_folder(cached.parent, name, is_given=True)
    # The run's own tokenizer may have tokens that the base model's lacks.
    given_folders, beside.folders = beside.folders, []
    has_configs = beside.add_folder(folder, "", is_given=False)
    if not has_configs and folder.resolve().name.startswith("checkpoint-"):
        beside.add_folder(folder.resolve().parent, "", is_given=False)
    beside.folders += given_folders
    return beside
