"""``--model NAME=MODEL_TYPE``: gives that name a tiny config and tokenizer, with no network."""

from __future__ import annotations

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.journal import MODEL_NAME, note, take_first
from pytest_zero3.tiny.models import small_config
from pytest_zero3.tiny.tokenizer import build_tokenizer

#: Long enough for prose, which the tokenizer takes a character at a time.
_POSITIONS = 4096


def install(plan: Plan) -> None:
    @cache
    def folder_of(name: str) -> str:
        config = small_config(plan.models[name], {})
        for part in (config, getattr(config, "text_config", None)):
            for field in ("max_position_embeddings", "original_max_position_embeddings"):
                if hasattr(part, field):
                    setattr(part, field, _POSITIONS)
        folder = tempfile.mkdtemp(prefix="stand-in-", dir=plan.scratch)
        Path(folder, "config.json").write_text(json.dumps(config.to_dict(), default=str))
        note(f"a {plan.models[name]} config and a tokenizer of characters stand in for {name}")
        return folder

    def from_folder(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        if str(name) in plan.models:
            name = folder_of(str(name))
            kwargs.pop("subfolder", None)
        return wrapped(name, *args, **kwargs)

    def tokenizer(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        if str(name) not in plan.models:
            return wrapped(name, *args, **kwargs)
        made = build_tokenizer()
        made.padding_side = kwargs.get("padding_side", made.padding_side)
        return made

    patching.wrap("stand-in-config")(from_folder)
    patching.wrap("stand-in-files")(from_folder)
    patching.wrap("stand-in-commit")(from_folder)
    patching.wrap("stand-in-revision")(from_folder)
    patching.wrap("stand-in-tokenizer")(tokenizer)
