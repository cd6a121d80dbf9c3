"""Has diffusers load the small `pipelines` with its own code, and keeps their calls short."""

from __future__ import annotations

import functools
import inspect
import os
import re
from types import SimpleNamespace
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import loads, pipelines, stand_ins
from pytest_zero3.script.rank.journal import MODEL_NAME, called_by_script, note, take_first
from pytest_zero3.script.rank.twins import for_any_file
from pytest_zero3.tiny.denoisers import SIDE

_OF_TRANSFORMERS = re.compile(r"(text_encoder|tokenizer|processor)(_\d)?")
_OF_A_PIPELINE = re.compile(r"model_index\.json|(unet|transformer|vae|scheduler)/\w*config\.json")
#: What a pipeline is called with, at most. Autoencoders of video take 4n + 1 or 8n + 1 frames.
_SHORT = {"height": SIDE, "width": SIDE, "num_inference_steps": 2, "num_frames": 9}


def _short_calls(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
    """Every pipeline registers its parts, and each has a ``__call__`` of its own."""
    cls = type(self)
    if (call := vars(cls).get("__call__")) and not hasattr(call, "is_short"):
        taken = inspect.signature(call).parameters

        @functools.wraps(call)
        def short(*given: Any, **options: Any) -> Any:
            note(f"a pipeline makes images of {SIDE} pixels a side, in two steps")
            free = set(list(taken)[len(given) :])
            for key in free & _SHORT.keys():
                options[key] = min(options.get(key) or _SHORT[key], _SHORT[key])
            options |= dict.fromkeys(free & {"use_resolution_binning"}, False)
            return call(*given, **options)

        vars(short)["is_short"], cls.__call__ = True, short
    return wrapped(*args, **kwargs)


def install(plan: Plan) -> None:
    patching.wrap("short-pipelines")(_short_calls)

    @patching.wrap("stand-in-pipeline")
    def load(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        if folder := pipelines.folder_for_class(plan, cls, str(name), kwargs):
            name, kwargs = folder, for_any_file(kwargs)
        if wrapped.__name__ == "from_pretrained" and (called := pipelines.models.get(str(name))):
            return loads.checked(called, functools.partial(wrapped, name, *args), kwargs)
        return wrapped(name, *args, **kwargs)

    @patching.wrap("pipeline-parts")
    def load_part(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if not _OF_TRANSFORMERS.fullmatch(slot := kwargs.get("subfolder") or ""):
            return wrapped(*args, **kwargs)
        name, args = take_first(args, kwargs, MODEL_NAME)
        folder = pipelines.folder_for(plan, str(name), kwargs)
        if folder and (own := stand_ins.folders.get(str(folder / slot))):
            name, kwargs = own, for_any_file(kwargs)
        return wrapped(name, *args, **kwargs)

    @patching.wrap("pipeline-files")
    def ask_hub(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("library_name") == stand_ins.ASKER or not called_by_script():
            return wrapped(*args, **kwargs)
        name, args = take_first(args, kwargs, "repo_id")
        is_listing = wrapped.__name__ == "model_info"
        asked = args[0] if args else kwargs.get("filename", "")
        file = os.path.join(kwargs.get("subfolder") or "", asked)
        is_of_pipeline = is_listing or _OF_A_PIPELINE.fullmatch(file)
        if not (is_of_pipeline and (folder := pipelines.folder_for(plan, name, {}))):
            return wrapped(name, *args, **kwargs)
        files = (each.relative_to(folder).as_posix() for each in folder.glob("*/*"))
        listed = [SimpleNamespace(rfilename=each) for each in files]
        return SimpleNamespace(siblings=listed) if is_listing else str(folder / file)
