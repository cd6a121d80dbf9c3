"""Answers a script that asks the Hub for a model's files by itself, and fetches no real weights."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import stand_ins, twins, weight_files
from pytest_zero3.script.rank.journal import called_by_script, note, take_first

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_LARGE = [f"*.{each}" for each in ("safetensors", "bin", "pt", "pth", "h5", "msgpack", "gguf")]
_ADAPTER = re.compile(r"lora|adapter|peft", re.IGNORECASE)


def _is_for_model(kwargs: dict[str, Any]) -> bool:
    is_ours = kwargs.get("library_name") == stand_ins.ASKER
    is_model = kwargs.get("repo_type") in (None, "model")
    return not is_ours and is_model and called_by_script("trl")  # Its value head reads the weights.


def _write_weights(name: str, folder: str) -> None:
    from safetensors.torch import load_file

    if not os.path.exists(pickled := os.path.join(folder, _WEIGHTS[1])):
        twins.write_twin(None, name, {}, folder)
        sys.modules["torch"].save(state := load_file(os.path.join(folder, _WEIGHTS[0])), pickled)
        weight_files.given.add(frozenset(state))


def install(plan: Plan) -> None:
    @patching.wrap("stand-in-snapshot")
    def snapshot(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, "repo_id")
        if not _is_for_model(kwargs):
            return wrapped(name, *args, **kwargs)
        if not (folder := stand_ins.folder_for(plan, name, kwargs)):
            note(f"the weights of {name} are not downloaded")
            ignored = kwargs.get("ignore_patterns") or []
            ignored = [ignored] if isinstance(ignored, str) else ignored
            return wrapped(name, *args, **kwargs | {"ignore_patterns": [*ignored, *_LARGE]})
        _write_weights(folder, folder)
        if own := kwargs.get("local_dir"):  # The script will load the model from there.
            stand_ins.folders[str(own)] = folder
        return folder

    @patching.wrap("stand-in-download")
    def download(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, "repo_id")
        file, args = take_first(args, kwargs, "filename")
        folder = _is_for_model(kwargs) and stand_ins.folder_for(plan, name, kwargs)
        if file in _WEIGHTS and _is_for_model(kwargs):
            folder = folder or tempfile.mkdtemp(prefix="twin-", dir=plan.scratch)
            _write_weights(stand_ins.folders.get(name, name), folder)
        if not folder:
            return wrapped(name, file, *args, **kwargs)
        if not os.path.exists(path := os.path.join(folder, file)):
            absent = sys.modules["huggingface_hub.utils"].LocalEntryNotFoundError
            raise absent(f"the stand-in for {name} has no {file}")
        return path

    @patching.wrap("stand-in-listing")
    def listing(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, "repo_id")
        if _is_for_model(kwargs) and stand_ins.cannot_be_had(name, kwargs):
            if _ADAPTER.search(os.path.basename(name)):
                note(f"{name} is taken for an adapter, by its name")
                return ["adapter_config.json", "adapter_model.safetensors"]
            if folder := stand_ins.folder_for(plan, name, kwargs):
                return sorted({*os.listdir(folder), *_WEIGHTS})
        return wrapped(name, *args, **kwargs)
