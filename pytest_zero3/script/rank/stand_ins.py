"""Gives a model that cannot be had a tiny config and tokenizer, with no network.

Its type is the one given to ``--model``, or else the one that its name or the script speaks of.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.frames import source_of
from pytest_zero3.script.plan import TEXT_ALONE, WITHOUT_EXPERTS, WITHOUT_OWN_CODE, Plan
from pytest_zero3.script.rank import images, real_sizes, token_ids
from pytest_zero3.script.rank.journal import (
    MODEL_NAME,
    callers,
    mark,
    note,
    reached,
    script_line,
    take_first,
)
from pytest_zero3.tiny import speech
from pytest_zero3.tiny.names import (
    guess_type,
    has_experts,
    is_reward_model,
    is_tied,
    labels_of,
    type_loaded_by,
)
from pytest_zero3.tiny.pipelines import Encoder, pipeline_of
from pytest_zero3.tiny.stand_in import StandIn
from pytest_zero3.tiny.widths import at_width
from pytest_zero3.unsharded import unsharded

HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only")
#: Tells our own requests from the script's.
ASKER = "pytest-zero3"
_SEES = re.compile(r"(?i)[-_](vision|vl)\b")
_SIZE_CHECK = re.compile(r"len\(tokenizer\)\)? *[!=]= *(\d{4,6})\b")
#: A script that looks is ready for a tokenizer with no pad token. Others may need one.
_PAD_CHECK = re.compile(r"\bif .*tokenizer\.pad_token(_id)? (is|==) None")

#: The folder of each name that has a stand-in. Each folder is a name of that stand-in too.
folders: dict[str, str] = {}
_made: dict[str, StandIn] = {}
#: The folders of the Llamas that stand in for models of another or an unknown type.
foreign_llamas: set[str] = set()
_on_hub: set[str] = set()


def folder_for(
    plan: Plan,
    given: object,
    kwargs: dict[str, Any],
    *,
    is_model: bool = False,
    kind: str | None = None,
    loader: object = None,
) -> str | None:
    """The folder with the stand-in for this model, or None if it needs none or can have none.

    Unless it ``is_model`` for certain, a name that speaks of no type gets none. A ``kind``
    overrides the name. The class that asks, the ``loader``, tells the type where the name does not.
    """
    if (name := str(given)) in folders or given is None:
        return folders.get(name)
    if name not in plan.models and _is_settled(name):
        return None
    from transformers import CONFIG_MAPPING

    kind = plan.models.get(name) or kind or guess_type(name, CONFIG_MAPPING.keys())
    if is_unnamed := is_model and not kind:
        own = getattr(loader, "model_type", None)
        kind = own if own in CONFIG_MAPPING else _usual_type(plan, CONFIG_MAPPING.keys())
    # Such a model's own code adds a tower, as Phi-3-vision's does to Phi-3.
    lacks_tower = (
        name not in plan.models
        and _SEES.search(Path(name).name)
        and not images.is_for_images(str(kind))
    )
    is_remote = bool(kind not in CONFIG_MAPPING or lacks_tower) and _trusts_remote_code(kwargs)
    if not (kind or is_remote) or (name not in plan.models and _is_on_hub(name, kwargs)):
        return None
    if is_unnamed and kind:
        note(f"the name {name} tells no model type, so {kind} is a guess")
    if is_remote or (is_unnamed and _trusts_remote_code(kwargs)):
        mark(WITHOUT_OWN_CODE)
    return _make(plan, name, None if is_remote else kind, is_unnamed)


def type_extended_by(cls: type) -> str | None:
    """A project's own class reads the config of the model that it extends, as LLaVA's does Llama's.

    Given that of the type in its name, it would be built at its default size of billions.
    """
    bases = [each for each in cls.__mro__ if each.__module__.startswith("transformers.models.")]
    config = getattr(bases[0], "config_class", None) if bases and bases[0] is not cls else None
    return getattr(config, "model_type", None)


def _usual_type(plan: Plan, types: Collection[str]) -> str | None:
    """That of another model of the run, as a reference model or a tokenizer lies apart from it."""
    given = (each for each in plan.models.values() if not pipeline_of(each))
    others = [*given, *(each.config.model_type for each in _made.values())]
    source = source_of(*(f.f_code.co_filename for _, f in callers("transformers", "peft")))
    return others[0] if others else type_loaded_by(source, types)


def _trusts_remote_code(kwargs: dict[str, Any]) -> bool:
    """The auto classes keep that argument to themselves when they first ask for a file."""
    scopes = (frame.f_locals for package, frame in callers() if package == "transformers")
    return any(each.get("trust_remote_code") for each in (kwargs, *scopes))


def cannot_be_had(name: str, kwargs: dict[str, Any]) -> bool:
    return not (_is_settled(name) or _is_on_hub(name, kwargs))


def _is_settled(name: str) -> bool:
    """Once training has begun, a missing model may be one that the script failed to save."""
    return name in _on_hub or os.path.exists(name) or "stepped" in reached


def posted_name(name: str) -> str:
    """The name that a stand-in's folder was made for. Any other name stays."""
    own = os.path.realpath(name) if os.path.islink(name) and name in folders else name
    return next((key for key, folder in folders.items() if folder == own), name)


def _is_on_hub(name: str, kwargs: dict[str, Any]) -> bool:
    from huggingface_hub import hf_hub_download, utils

    try:
        options = {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}
        hf_hub_download(name, "config.json", library_name=ASKER, **options)
    except utils.LocalEntryNotFoundError:
        return False
    except utils.EntryNotFoundError:  # It holds an adapter or a tokenizer alone.
        pass
    except (OSError, ValueError, utils.HfHubHTTPError):
        return False
    _on_hub.add(name)
    return True


@unsharded()  # It may be the first to import the model's code; see `twins._import_model`.
def _make(
    plan: Plan, name: str, own_kind: str | None, is_guess: bool, encoder: Encoder | None = None
) -> str:
    """A model of no type that transformers has gets a Llama."""
    import transformers

    kind = own_kind or "llama"
    config = (made := StandIn(kind, is_foreign=is_guess or not own_kind)).config
    if encoder:
        made.encode_prompts(encoder)
    if is_reward_model(name):
        made.add_score_head()
    if labels := labels_of(name):
        made.name_labels(labels)
    if hasattr(config, "vocab_size") and _SIZE_CHECK.search(_calling_source()):
        made.keep_vocabulary()  # Such a script holds the model's size to the tokenizer's too.
    if is_tied(name):
        made.tie()
    # Frameworks tell a model's family by the name of its folder.
    called = (own_kind and Path(name).name) or kind
    folder = Path(tempfile.mkdtemp(prefix="stand-in-", dir=plan.scratch), called)
    folder.mkdir(exist_ok=True)
    if speech.is_for_speech(kind):
        speech.write_files(config, folder)
    else:
        names = ("pad_token_id", "eos_token_id", "bos_token_id")
        tokens = {each: getattr(config, each, None) for each in names}
        transformers.GenerationConfig(**tokens).save_pretrained(folder)
        made.tokenizer({}).save_pretrained(folder)
    values = at_width(config.to_dict(), plan.width)
    (folder / "config.json").write_text(text := json.dumps(values, default=str))
    if own_kind and name not in plan.models and has_experts(name) and "expert" not in text:
        mark(WITHOUT_EXPERTS)
    if made.has_vision:  # ms-swift asks for a processor only if it finds this file.
        images.seeing.add(kind)
        (folder / "preprocessor_config.json").write_text("{}")
    if kind == "qwen2_5_omni":  # It does not load without its voices.
        sys.modules["torch"].save({}, folder / "spk_dict.pt")
    folders[name] = folders[str(folder)] = str(folder)
    _made[str(folder)] = made
    if kind == "llama" and (is_guess or not own_kind):
        foreign_llamas.add(str(folder))
    token_ids.install()
    real_sizes.remember(name, None, values)
    why = f", {'which' if own_kind else 'whose own code'} cannot be had; --model names another type"
    why = "" if plan.models.get(name) == kind else why
    if not encoder:
        note(f"a {kind} config and a tokenizer of characters stand in for {name}{why}")
    return str(folder)


def text_encoder(plan: Plan, name: str, encoder: Encoder) -> str:
    """The folder with the stand-in for that part of one of diffusers' pipelines."""
    import transformers

    if encoder.kind not in transformers.CONFIG_MAPPING and hasattr(transformers, encoder.cls):
        config = getattr(transformers, encoder.cls).config_class  # as CLIP's is in 4.39
        transformers.AutoConfig.register(encoder.kind, config)
    return _make(plan, name, encoder.kind, False, encoder)


def _calling_source() -> str:
    line = script_line()
    return source_of(line[0]) if line else ""


def _demanded_size() -> int:
    """Some scripts refuse any tokenizer but their project's, which they tell by its size."""
    found = _SIZE_CHECK.search(_calling_source())
    if found:
        note(f"the stand-in's tokenizer has {found[1]} tokens, as the script demands")
    return int(found[1]) if found else 0


def _processor(plan: Plan, made: StandIn, options: dict[str, Any]) -> Any:
    """The type's own processor if that can be built, and else a tokenizer that serves as one."""
    if made.has_vision:
        images.ask_for_torchvision(plan, is_needed=images.is_for_images(made.config.model_type))
        try:
            return made.processor(options)
        except Exception as error:  # Whatever a processor's own code raises.
            if find_spec("torchvision"):  # Without it, the run is one on text.
                if isinstance(error, ImportError):  # The real processor would lack that too.
                    raise
                mark(TEXT_ALONE)
            said = " ".join(str(error).split())[:120]
            note(f"the stand-in's processor takes text alone ({type(error).__name__}: {said})")
    tokenizer = made.tokenizer(options)
    tokenizer.tokenizer = tokenizer
    return tokenizer


def install(plan: Plan) -> None:
    def from_folder(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        key = "pretrained_model_name" if "pretrained_model_name" in kwargs else MODEL_NAME
        name, args = take_first(args, kwargs, key)
        if folder := folder_for(plan, name, kwargs, is_model=True, loader=cls):
            kwargs.pop("subfolder", None)
        return wrapped(folder or name, *args, **kwargs)

    def extractor(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        return wrapped(folder_for(plan, name, kwargs) or name, *args, **kwargs)

    def tokenizer(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        if not (folder := folder_for(plan, name, kwargs, is_model=True)):
            return wrapped(name, *args, **kwargs)
        if speech.is_for_speech(_made[folder].config.model_type):
            return wrapped(folder, *args, **kwargs)
        endings = ("_token", "_tokens", "_side", "model_max_length", "chat_template")
        options = {k: v for k, v in kwargs.items() if k.endswith(endings) and k != "use_auth_token"}
        options = {k: v for k, v in options.items() if not isinstance(v, bool | None)}
        options["name_or_path"] = str(name)
        if _made[folder].is_unpadded and _PAD_CHECK.search(_calling_source()):
            options.setdefault("pad_token", None)
        if "Processor" not in cls.__name__:
            return _made[folder].tokenizer(options, _demanded_size())
        return _processor(plan, _made[folder], options)

    @patching.wrap("stand-in-image-processor")
    def image_processor(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        name, args = take_first(args, kwargs, MODEL_NAME)
        if not (folder := folder_for(plan, name, kwargs)):
            return wrapped(name, *args, **kwargs)
        config = _made[folder].config
        side = getattr(getattr(config, "vision_config", config), "image_size", None)
        square = {"height": side, "width": side}
        return cls(**({"size": square, "crop_size": square} if isinstance(side, int) else {}))

    patching.wrap("stand-in-config")(from_folder)
    patching.wrap("stand-in-files")(from_folder)
    patching.wrap("stand-in-commit")(from_folder)
    patching.wrap("stand-in-revision")(from_folder)
    patching.wrap("stand-in-extractor")(extractor)
    patching.wrap("stand-in-tokenizer")(tokenizer)
