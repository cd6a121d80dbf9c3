"""Writes small random pipelines and models of diffusers, in folders like the published ones.

Their text encoders and tokenizers are those of `stand_ins`.
"""

from __future__ import annotations

import inspect
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.plan import HAS_TWIN, Plan
from pytest_zero3.script.rank import real_sizes, shards, stand_ins, twins
from pytest_zero3.script.rank.journal import (
    callers,
    mark,
    note,
    reached,
    script_source,
)
from pytest_zero3.tiny.denoisers import shrink_denoiser
from pytest_zero3.tiny.pipelines import PIPELINES, Part, Pipeline, classes_in, pipeline_of
from pytest_zero3.tiny.sizes import EVEN_WIDTH
from pytest_zero3.unsharded import unsharded

_INDEX, _CONFIG, _SCHEDULE = "model_index.json", "config.json", "scheduler_config.json"
_LATER = "for a later release, add --with diffusers==VERSION"
_WEIGHTS = "diffusion_pytorch_model"


class _Made(NamedTuple):
    pipeline: Pipeline
    folder: Path


#: By the posted name, and by the folder's.
_made: dict[str, _Made] = {}
#: For each folder with a twin, what to call it.
models: dict[str, str] = {}


def _published(name: str, file: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A config of the real pipeline. It is empty where that cannot be had."""
    from huggingface_hub import hf_hub_download

    options = {key: kwargs[key] for key in stand_ins.HUB_OPTIONS if key in kwargs}
    options |= {"subfolder": None, "library_name": stand_ins.ASKER}
    try:
        path = Path(name, file) if os.path.isdir(name) else hf_hub_download(name, file, **options)
        return dict(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError):
        return {}


def _is_left(plan: Plan, name: str, kwargs: dict[str, Any]) -> bool:
    """What a tiny run saved loads as it is, and so does what it should have saved by now.

    So does a config that the script names by its file, and one for a single file of real weights.
    """
    if os.path.isfile(name) or any(f.f_code.co_name == "from_single_file" for _, f in callers()):
        return True
    if name in _made or name in models.values():
        return False
    is_pipeline = twins.is_tiny_output(plan, os.path.join(name, _INDEX), {})
    return "stepped" in reached or is_pipeline or twins.is_tiny_output(plan, name, kwargs)


def _chosen(name: str, kind: str) -> Pipeline | None:
    if not (pipeline := pipeline_of(kind)):
        known = ", ".join(each.cls for each in PIPELINES)
        raise Zero3Error(f"--model {name}={kind}: that is a pipeline, so give one of {known}")
    return pipeline


def _pipeline(plan: Plan, name: str, kwargs: dict[str, Any], asker: str = "") -> _Made | None:
    """None for a real pipeline of a kind that has no stand-in, which then loads as it is."""
    if name not in _made:
        if name in plan.models:
            real, pipeline = "", _chosen(name, plan.models[name])
        elif real := str(_published(name, _INDEX, kwargs).get("_class_name") or ""):
            pipeline = pipeline_of(real) if hasattr(sys.modules["diffusers"], real) else None
            pipeline = pipeline and replace(pipeline, cls=real)
        else:
            pipeline = pipeline_of(asker, classes_in(script_source()), name)
        if real and not pipeline:
            return None
        if not pipeline:
            pipeline = PIPELINES[-1]
            note(f"neither the script nor the name {name} tells a pipeline that has a stand-in")
        folder = Path(tempfile.mkdtemp(prefix="pipeline-", dir=plan.scratch))
        _write_pipeline(plan, name, pipeline, folder, kwargs if real else None)
        _made[name] = _made[str(folder)] = _Made(pipeline, folder)
        why = "with its own configs, cut down" if real else "as it cannot be had"
        note(f"a small random {pipeline.cls} stands in for {name}, {why}")
    return _made[name]


def folder_for(plan: Plan, name: str, kwargs: dict[str, Any]) -> Path | None:
    """That of the whole pipeline, in a run that has imported diffusers."""
    if "diffusers" not in sys.modules or _is_left(plan, name, kwargs):
        return None
    made = _pipeline(plan, name, kwargs)
    return made.folder if made else None


@unsharded()
def _write_pipeline(
    plan: Plan, name: str, pipeline: Pipeline, folder: Path, hub: dict[str, Any] | None
) -> None:
    """With ``hub``, the options by which the real one can be had, its configs count."""
    library = sys.modules["diffusers"]
    if not hasattr(library, pipeline.cls):
        raise Zero3Error(f"diffusers {library.__version__} has no {pipeline.cls}; {_LATER}")
    index: dict[str, Any] = {"_class_name": pipeline.cls, "_diffusers_version": library.__version__}
    for slot, part in pipeline.parts.items():
        file = f"{slot}/{_SCHEDULE if slot == 'scheduler' else _CONFIG}"
        real = {} if hub is None else _published(name, file, hub)
        part = (
            Part(real["_class_name"], real)
            if hasattr(library, real.get("_class_name", ""))
            else part
        )
        _write_part(plan, f"{name}/{slot}", part, pipeline, folder / slot)
        index[slot] = ["diffusers", part.cls]
    for ending, encoder in pipeline.named_encoders.items():
        own = stand_ins.text_encoder(plan, f"{name}/text_encoder{ending}", encoder)
        slots = {"text_encoder": encoder.cls, "tokenizer": encoder.tokenizer}
        slots |= {"processor": encoder.processor} if encoder.processor else {}
        for slot, cls in slots.items():
            (link := folder / f"{slot}{ending}").symlink_to(own)
            stand_ins.folders[str(link)], index[link.name] = own, ["transformers", cls]
    taken = inspect.signature(getattr(library, pipeline.cls)).parameters
    index |= {slot: [None, None] for slot in taken.keys() & {"safety_checker", "feature_extractor"}}
    index |= dict.fromkeys(taken.keys() & {"requires_safety_checker"}, False)
    (folder / _INDEX).write_text(json.dumps(index))


def _write_part(
    plan: Plan, name: str, part: Part, pipeline: Pipeline, folder: Path, cls: Any = None
) -> None:
    library, torch = sys.modules["diffusers"], sys.modules["torch"]
    cls = cls or getattr(library, part.cls)
    taken = inspect.signature(cls.__init__).parameters
    real = {k: v.default for k, v in taken.items() if v.default is not v.empty}
    real |= {key: value for key, value in part.settings.items() if key in taken}
    header = {"_class_name": cls.__name__, "_diffusers_version": library.__version__}
    folder.mkdir(exist_ok=True)
    if not issubclass(cls, torch.nn.Module):
        (folder / _SCHEDULE).write_text(json.dumps(header | dict(part.settings)))
        return
    real = json.loads(json.dumps(real))  # Some classes refuse the tuples of their own defaults.
    small = shrink_denoiser(real, plan.width or EVEN_WIDTH, pipeline.joined)
    twin, _ = twins.random_twin(lambda: cls(**small), name)
    tensors = {key: each.contiguous() for key, each in twin.state_dict().items()}
    shards.publish(tensors, folder, 1, _WEIGHTS)
    (folder / _CONFIG).write_text(json.dumps(header | small))
    real_sizes.remember_denoiser(cls, real, small)
    models[str(folder)] = name
    mark(HAS_TWIN)


def folder_for_class(plan: Plan, cls: Any, name: str, kwargs: dict[str, Any]) -> str | None:
    """Where the model, scheduler or pipeline that ``cls`` asks for lies. None leaves the call."""
    slot = kwargs.get("subfolder") or ""
    if os.path.join(name, slot).rstrip("/") in models or _is_left(plan, name, kwargs):
        return None
    if str(Path(name).parent) in _made:  # A pipeline loads its parts.
        return None
    is_model = issubclass(cls, sys.modules["torch"].nn.Module)
    if slot or not is_model:
        if not (made := _pipeline(plan, name, kwargs, cls.__name__)):
            return None
        part = made.pipeline.parts.get(slot)
        if not is_model or (part and cls.__name__ in (part.cls, "ModelMixin")):
            return str(made.folder / (slot or "scheduler" * ("Scheduler" in cls.__name__)))
    return _lone_model(plan, cls, os.path.join(name, slot).rstrip("/"), name, kwargs)


@unsharded()
def _lone_model(plan: Plan, cls: Any, called: str, name: str, kwargs: dict[str, Any]) -> str:
    """One that is published apart, as ControlNets are, or has a class of the script's own."""
    of_run = [each.pipeline for each in _made.values()]
    pipeline = [*of_run, pipeline_of(classes_in(script_source()), name) or PIPELINES[-1]][0]
    bases, usual = {each.__name__ for each in cls.__mro__}, next(iter(pipeline.parts.values()))
    alike = next((each for each in pipeline.parts.values() if each.cls in bases), usual)
    real = _published(name, os.path.join(kwargs.get("subfolder") or "", _CONFIG), kwargs)
    folder = tempfile.mkdtemp(prefix="twin-", dir=plan.scratch)
    _write_part(plan, called, Part(alike.cls, real or alike.settings), pipeline, Path(folder), cls)
    note(f"{called} is a small random {cls.__name__}")
    return folder
