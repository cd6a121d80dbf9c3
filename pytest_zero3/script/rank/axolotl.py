"""Fits axolotl's config to a CPU, and in a tiny run gives it rows for the data that it names."""

from __future__ import annotations

import os
import re
import zlib
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.data_forms import ANY, FORMS, IMAGE_FORMS, Row, rows
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import configs, data
from pytest_zero3.script.rank.arguments import MOST_TOKENS
from pytest_zero3.script.rank.journal import change, lower, note

_LISTS = ("datasets", "test_datasets", "pretraining_dataset")
#: These choose among a data set's files, and a stand-in has one.
_OF_THE_FILES = ("name", "revision", "shards", "skip")
_FOR_A_GPU = re.compile(r"tf32|torch_compile|(flash|xformers|flex|s2)_att\w+|lora_\w+_kernel")
#: The columns that its strategies read by default. One row serves them all.
_USUAL = ("instruction", "input", "output", "text", "system", "question", "prompt", "response")


def install(plan: Plan, device: str) -> None:
    @patching.wrap("axolotl-config")
    def validate(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        config = args[0]
        if device == "cpu":
            _drop_kernels(config)
            kwargs.get("capabilities", {})["bf16"] = True  # Early checkouts take none.
        configs.fit_group(config, "sequence_parallel_degree")
        if plan.tiny:
            lower(config, "sequence_len", MOST_TOKENS)
            # Its callback would need the run of wandb that Trainer no longer starts.
            for name in filter(config.get, ("wandb_project", "use_wandb")):
                change(config, name, None)
            config["dataset_num_proc" if "dataset_num_proc" in config else "dataset_processes"] = 1
            for name in (each for each in _LISTS if isinstance(config[each], list)):
                entries = (_entry(plan, dict(each), config) for each in config[name])
                config[name] = list(map(type(config), entries))
        return wrapped(*args, **kwargs)

    if device == "cpu":
        patching.wrap("axolotl-bf16")(lambda *_: True)


def _drop_kernels(config: Any) -> None:
    has_flash = config["flash_attention"] or "flash" in str(config["attn_implementation"])
    for name in filter(_FOR_A_GPU.fullmatch, list(config)):
        if config[name]:
            note(f"{name}={config.pop(name)!r} is dropped")
    if config["adapter"]:  # Unless one of these is given, later releases turn them all on.
        config["lora_mlp_kernel"] = False
    if has_flash and config["attn_implementation"]:
        change(config, "attn_implementation", "sdpa")
    elif has_flash:  # Packing needs an attention that is named.
        config["sdp_attention"] = True


def _entry(plan: Plan, entry: dict[str, Any], config: Any) -> dict[str, Any]:
    """The entry itself where its data is here, and otherwise one for a stand-in."""
    name = str(entry.get("path"))
    choice = data.chosen_for(plan, [name])
    if not choice and os.path.exists(name):
        return entry
    usual = "unpaired" if config["rl"] == "kto" else "chat"
    usual = "preference" if config["rl"] in ("dpo", "ipo", "orpo", "simpo") else usual
    if (choice := choice or plan.data.get(ANY) or usual) in IMAGE_FORMS:
        note(f"the rows for {name} have no images, as none are made up for axolotl")
        choice = usual
    own = {choice.removeprefix("chat-"): _rows(entry, choice)} if choice in FORMS else {}
    found = data.rows_for(name, choice, own)
    kept = {key: value for key, value in entry.items() if key not in _OF_THE_FILES}
    # Ranks find what the first has prepared by the hash of this path, so all must have the same.
    file = os.path.join(plan.scratch, f"data-{zlib.crc32(repr(entry).encode())}.jsonl")
    os.replace(data.write_rows(plan, found, file), file)
    return kept | {"path": file, "data_files": [file], "ds_type": "json", "split": "train"}


def _rows(entry: dict[str, Any], form: str) -> list[Row]:
    """A strategy's name tells the shape of its rows, and options may rename its columns."""
    kind = entry.get("type")
    if not kind:
        return [row | {"labels": row["input_ids"]} for row in rows(["input_ids", "attention_mask"])]
    if kind == "stepwise_supervised":
        return rows(FORMS["stepwise"])
    if form == "unpaired":
        return rows(FORMS[form])
    entry = entry | (kind if isinstance(kind, dict) else {})
    fields = [value for key, value in entry.items() if re.fullmatch(r"field(_\w+)?", key) and value]
    found = rows([*fields, *_USUAL, "chosen", "rejected", "chosen_response", "rejected_response"])
    return [row | _messages(row, entry, form) for row in found]


def _messages(row: Row, entry: dict[str, Any], form: str) -> Row:
    names = entry.get("message_property_mappings") or {}
    role = names.get("role") or entry.get("message_field_role") or "role"
    content = names.get("content") or entry.get("message_field_content") or "content"

    def said(speaker: str, text: str) -> Row:
        older = {"from": "human" if speaker == "user" else "gpt", "value": text}  # ShareGPT's
        return older | {role: speaker, content: text}

    kind, asked = str(entry["type"]), said("user", row["instruction"])
    answers = {
        entry.get(f"field_{name}") or name: said("assistant", row[name])
        for name in ("chosen", "rejected")
    }
    if kind == "chat_template.default":
        return {entry.get("field_messages") or "messages": [asked]} | answers
    if form == "preference":
        has_chats = re.search(r"\.ultra|argilla_chat|chat_template\.argilla", kind)
        return {name: [asked, each] for name, each in answers.items()} if has_chats else {}
    chats = [entry.get("field_messages") or "messages", "conversations"]
    return {name: [asked, said("assistant", row["output"])] for name in chats}
