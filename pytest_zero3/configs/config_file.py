"""``--config``: a DeepSpeed JSON or an accelerate YAML, as people have them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_zero3.configs import accelerate_yaml, deepspeed_json, moved, pasted
from pytest_zero3.configs.deepspeed import apply_accelerate_settings
from pytest_zero3.errors import Zero3Error

_DEEPSPEED_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_LOOKS_LIKE_JSON = re.compile(
    r"(?:\s|(?://|#)[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*"
    r"(?:(?:\[[^]\n]*\] +)*\w[\w ]*[=:]\s*)?\{"
)


@dataclass(frozen=True)
class ConfigFile:
    #: The file as it was named. None for a mapping, and where there is no config.
    name: str | None = None
    #: A DeepSpeed config, where the file is one or points to one.
    json: dict[str, Any] | None = None
    #: An accelerate config's settings, without their nesting.
    settings: dict[str, str] = field(default_factory=dict)
    #: Every file that was read.
    sources: tuple[Path, ...] = ()
    #: An accelerate config whole, as ``accelerate launch`` is to read it.
    launch: dict[str, Any] | None = None

    @property
    def stage(self) -> int | None:
        stage = self.settings.get("zero_stage")
        if self.json is not None:
            own = self.json.get("zero_optimization", {}).get("stage", 0)
            stage = stage if own == "auto" else own
        elif self.settings and stage is None:
            stage = "2"  # accelerate's default
        return None if stage is None else int(stage)

    @property
    def processes(self) -> int | None:
        return int(self.settings.get("num_processes") or 0) or None

    def for_deepspeed(self) -> dict[str, Any] | None:
        """The same as a DeepSpeed config, for a script that calls DeepSpeed or Lightning itself."""
        if self.json is not None or not self.settings:
            return self.json
        given = {k: v for k, v in self.settings.items() if v not in ("auto", "none")}
        typed = {k: json.loads(v) if k.startswith("gradient_") else v for k, v in given.items()}
        typed["zero3_save_16bit_model"] = given.get("zero3_save_16bit_model") == "true"
        config: dict[str, Any] = {"zero_optimization": {"stage": self.stage}}
        apply_accelerate_settings(config, typed)
        if given.get("mixed_precision") in ("bf16", "fp16"):
            config[given["mixed_precision"]] = {"enabled": True}
        return config

    def variables(self, stage: int | None, folder: Path) -> dict[str, str]:
        """Have accelerate use this JSON or this stage, where no launcher has set it up."""
        found = {} if stage is None else {"DEEPSPEED_ZERO_STAGE": str(stage)}
        if self.json is not None:
            (file := folder / "deepspeed.json").write_text(json.dumps(self.json))
            found["DEEPSPEED_CONFIG_FILE"] = str(file)
        found |= {"USE_DEEPSPEED": "true"} if found else {}
        return {f"ACCELERATE_{name}": value for name, value in found.items()}


def load(given: str | os.PathLike[str] | Mapping[str, Any] | None, cwd: Path) -> ConfigFile:
    if given is None:
        return ConfigFile()
    if isinstance(given, Mapping):
        return ConfigFile(json=_checked(json.loads(json.dumps(dict(given))), "config"))
    path = Path(given)
    try:
        content, is_json = _content(path)
        if is_json and "deepspeed_config" not in content:
            return ConfigFile(str(given), _checked(content, given), sources=(path,))
        settings = accelerate_yaml.settings_of(content)
    except ValueError as error:
        raise Zero3Error(f"{given}: {error}; give DeepSpeed JSON or accelerate YAML") from None
    launch = _for_launch(content, path, cwd)
    if (pointed := settings.get("deepspeed_config_file", "none")) == "none":
        return ConfigFile(str(given), None, settings, (path,), launch)
    if not (file := cwd / launch["deepspeed_config"]["deepspeed_config_file"]).is_file():
        place = _places(pointed, path, cwd)[-1]
        raise Zero3Error(f"{given} points to {pointed}, which is missing; save it as {place}")
    config = _checked(deepspeed_json.read(file), file)
    return ConfigFile(str(given), config, settings, (path, file), launch)


def for_accelerate(given: str, cwd: Path) -> dict[str, Any]:
    """The config of an ``accelerate launch``, tidied. It need not be one for DeepSpeed."""
    try:
        return _for_launch(_content(Path(given))[0], Path(given), cwd)
    except ValueError as error:
        raise Zero3Error(f"{given}: {error}; give accelerate's YAML") from None


def _content(path: Path) -> tuple[dict[str, Any], bool]:
    """What the file holds, and whether that is JSON. Raises ``ValueError``."""
    text = pasted.unfenced(pasted.read(path))
    if not text.strip():
        raise ValueError("it is empty")
    if _LOOKS_LIKE_JSON.match(text) and not re.match(r"\s*deepspeed_config\s*:", text):
        return deepspeed_json.parse(text), True
    return accelerate_yaml.read(text), False


def _places(pointed: str, path: Path, cwd: Path) -> list[Path]:
    """The path is the reporter's, so an end of it will do, or its last part beside the YAML."""
    end = moved.found_here(pointed, cwd) or pointed
    name = re.split(r"[/\\]", pointed)[-1]
    return [cwd / pointed, path.parent / pointed, cwd / end, path.parent / name]


def _for_launch(content: dict[str, Any], path: Path, cwd: Path) -> dict[str, Any]:
    launch: dict[str, Any] = accelerate_yaml.typed(content)
    section = launch.get("deepspeed_config") or {}
    kind = launch.get("distributed_type") or ("DEEPSPEED" if section else "NO")
    launch |= {"distributed_type": str(kind).upper(), "compute_environment": "LOCAL_MACHINE"}
    launch.setdefault("num_processes", 2)
    if "gpu_ids" in launch:  # They are the reporter's.
        launch["gpu_ids"] = "all"
    for name, value in section.items():  # YAML's no is false, and accelerate would take it so.
        section[name] = False if str(value).lower() == "no" else value
    if pointed := section.get("deepspeed_config_file"):
        found = next((place for place in _places(pointed, path, cwd) if place.is_file()), None)
        section["deepspeed_config_file"] = os.path.abspath(found) if found else pointed
    return launch


def _checked(config: dict[str, Any], name: object) -> dict[str, Any]:
    if not _DEEPSPEED_KEYS & config.keys():
        raise Zero3Error(f"{name} has no zero_optimization; is it the DeepSpeed config?")
    zero = config.get("zero_optimization", {})
    stage = zero.get("stage", 0) if isinstance(zero, dict) else None
    if not re.fullmatch(r"[0-3](\.0)?|auto", str(stage)):
        raise Zero3Error(f"{name}: zero_optimization needs a stage from 0 to 3")
    if stage not in (0, "auto"):
        zero["stage"] = int(str(stage)[0])
    return config
