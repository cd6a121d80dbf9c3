"""Gives ms-swift's command line local models and data, in a tiny run.

It would fetch all of a model's weights before transformers sees the name, and from ModelScope.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from importlib import import_module

from pytest_zero3 import libraries
from pytest_zero3.errors import Zero3Error
from pytest_zero3.frames import source_of
from pytest_zero3.script.data_forms import ANY, Row, cell, rows
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import data, images, peft, resuming, stand_ins
from pytest_zero3.script.rank.journal import note

_MODELS = (
    *("model", "ref_model", "reward_model", "teacher_model"),
    *("model_id_or_path", "ref_model_id_or_path", "model_cache_dir"),
)
_ADAPTERS = ("adapters", "ref_adapters", "reward_adapters")
_DATA = ("dataset", "val_dataset", "custom_train_dataset_path", "custom_val_dataset_path")
_ENTRY = re.compile(r"\bswift[./]cli[./](sft|pt|rlhf)(\.py)?$")
_CALL = re.compile(r"(?s)\bfrom swift\b.*\b(sft|pt|rlhf)_main\(\)")
#: A Qwen2 stands in for it.
_FIRST_QWEN = re.compile(r"(?i)^qwen-[\d._]+b")
_FORMS = {"grpo": "prompt", "ppo": "prompt", "kto": "unpaired", "gkd": "chat"}
#: A few stand-in rows. The logits of a pack of the real length would fill the memory.
_PACKED_TOKENS = 384
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


def is_started_by(plan: Plan) -> bool:
    """Its own command hands a file of ``swift.cli`` to torchrun, and so do many reporters."""
    return plan.program == "swift" or bool(_command_of(plan.argv[0]))


def _command_of(script: str) -> str | None:
    """Its examples have scripts that only call a command's function, which reads the options."""
    found = _ENTRY.search(script) or _CALL.search(source_of(script))
    return found[1] if found else None


def adapt(plan: Plan) -> list[str]:
    """The script's path and arguments, with those replaced that name what cannot be had."""
    words = [
        part
        for word in plan.argv
        for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    command = _command_of(words[0])
    form = "text" if command == "pt" else "chat"
    if command == "rlhf":
        kinds = (words[place] for place in _values_of(["rlhf_type"], words))
        form = _FORMS.get(next(kinds, "dpo"), "preference")
    task = next((words[place] for place in _values_of(["task_type"], words)), "")
    if is_version_2 := libraries.satisfied("ms-swift<3"):
        words += list(_paths_for_types(words))
    for place in _values_of(_MODELS, words):  # First, as the data depends on the model.
        words[place] = _model_folder(plan, words[place])
    words += list(_types_of_stand_ins(words, is_version_2=is_version_2))
    names = [words[place] for place in _values_of(_DATA, words)]
    for place in _values_of(_DATA, words):
        words[place] = _data_file(plan, words[place], form, task, names)
    if "--dataset" in words and libraries.satisfied("ms-swift<2.1"):  # It takes only known names.
        words = [f"--{_DATA[2]}" if word == "--dataset" else word for word in words]
        if os.environ.pop("USE_HF", None):
            note("USE_HF is dropped, as this release would then refuse a data file")
    if libraries.satisfied("ms-swift<1.6.2"):  # Its --model_id_or_path takes only names too.
        words = ["--model_cache_dir" if word == "--model_id_or_path" else word for word in words]
    packs = any(words[place].lower() == "true" for place in _values_of(["packing"], words))
    if packs and not (plan.data or any(map(os.path.exists, names))):
        note(f"stand-in rows are packed to at most {_PACKED_TOKENS} tokens")
        words += ["--max_length", str(_PACKED_TOKENS)]
    for place in _values_of(_ADAPTERS, words):
        words[place] = peft.adapter_for(plan, words[place], {})
    for place in list(_values_of(["resume_from_checkpoint"], words))[:1]:
        found = resuming.checkpoint_for(plan, words[place])
        words[place - 1 : place + 1] = [words[place - 1], found] if found else []
    check = "--check_model_is_latest" if is_version_2 else "--check_model"
    note(f"{check} false, as that would ask ModelScope about the model")
    return [*words, check, "false"]


def _paths_for_types(words: list[str]) -> Iterator[str]:
    """In version 2 a type such as ``qwen2-7b-instruct`` names the model, unless a path does."""
    for role in ("model", "ref_model"):
        if not any(_values_of([f"{role}_id_or_path", f"{role}_cache_dir"], words)):
            for place in _values_of([f"{role}_type"], words):
                yield from (f"--{role}_id_or_path", words[place])
        elif not any(_values_of([f"{role}_type"], words)):  # It could not tell that of a folder.
            registry = import_module("swift.llm").MODEL_MAPPING
            types = {str(each["model_id_or_path"]).lower(): k for k, each in registry.items()}
            for place in _values_of([f"{role}_id_or_path"], words):
                if kind := types.get(words[place].lower()):
                    yield from (f"--{role}_type", kind)


def _types_of_stand_ins(words: list[str], *, is_version_2: bool) -> Iterator[str]:
    """With the real model's type, ms-swift would look for modules that only its own code has."""
    for place in _values_of(_MODELS, words):
        folder, role = words[place], words[place - 1][2:].replace("-", "_")
        if folder in stand_ins.foreign_llamas:
            kind = "llama2-7b-chat" if is_version_2 else "llama"
        elif folder in stand_ins.folders and _FIRST_QWEN.search(os.path.basename(folder)):
            kind = "qwen1half-7b-chat" if is_version_2 else "qwen2"
        else:
            continue
        option = f"--{re.sub('_id_or_path|_cache_dir', '', role)}_type"
        note(f"{option} {kind}, to match the stand-in")
        yield from (option, kind)


def _values_of(options: Collection[str], words: list[str]) -> Iterator[int]:
    option = None
    for place, word in enumerate(words):
        if word.startswith("--"):
            option = word[2:].replace("-", "_")
        elif option in options:
            yield place


def _model_folder(plan: Plan, name: str) -> str:
    if folder := stand_ins.folder_for(plan, name, {"trust_remote_code": True}, is_model=True):
        return folder
    folder = name if os.path.exists(name) else _small_files(name)
    from transformers import PretrainedConfig

    PretrainedConfig.get_config_dict(folder)  # which notes whether it takes images
    return folder


def _small_files(name: str) -> str:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=_SMALL_FILES)
    except (OSError, ValueError):
        raise Zero3Error(f"{name} cannot be had; add --model {name}=MODEL_TYPE") from None
    note(f"the config and tokenizer of {name} come from the Hugging Face Hub")
    return str(folder)


def _data_file(plan: Plan, word: str, form: str, task: str, names: list[str]) -> str:
    name = re.sub(r"#\d+$", "", word)
    choice = data.chosen_for(plan, [name, word])
    if not choice and os.path.exists(name):
        return word
    chat = rows(["messages"])
    forms: dict[str, list[Row]] = {
        "text": [{"messages": row["messages"][1:]} for row in chat],
        "prompt": [{"messages": r["messages"][:1], "solution": "7"} for r in chat],
        "preference": [r | {"rejected_response": cell("rejected", n)} for n, r in enumerate(chat)],
        "unpaired": [row | {"label": bool(number % 2)} for number, row in enumerate(chat)],
    }
    if libraries.satisfied("ms-swift<3"):  # It refuses an answer without a question.
        forms["text"] = [{"response": row["messages"][1]["content"]} for row in chat]
    if task == "seq_cls":
        forms["chat"] = [
            r | {"messages": r["messages"][:1], "label": n % 2} for n, r in enumerate(chat)
        ]
    elif task.endswith(("embedding", "reranker")):
        forms["chat"] = [_with_passages(row, chat[n - 1], task) for n, row in enumerate(chat)]
    choice, every = images.choose(choice or plan.data.get(ANY), form, name, names)
    found = images.as_files(plan, data.rows_for(name, choice, forms), every)
    return data.write_rows(plan, found, "stand-in.jsonl") + word[len(name) :]


def _with_passages(row: Row, other: Row, task: str) -> Row:
    """A question, with its own answer to be ranked above another's."""
    role = "user" if task == "embedding" else "assistant"
    good, bad = ([[each["messages"][1] | {"role": role}]] for each in (row, other))
    return {"messages": row["messages"][:1], "positive_messages": good, "negative_messages": bad}
