"""``--config``: a DeepSpeed JSON or an accelerate YAML, as people have them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_zero3.configs import accelerate_yaml, deepspeed_json, pasted
from pytest_zero3.configs.deepspeed import apply_accelerate_settings
from pytest_zero3.errors import Zero3Error

#: What ``accelerate launch`` calls each setting in the environment of a rank.
_VARIABLES = {
    "zero_stage": "DEEPSPEED_ZERO_STAGE",
    "zero3_init_flag": "DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "offload_optimizer_device": "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "deepspeed_moe_layer_cls_names": "DEEPSPEED_MOE_LAYER_CLS_NAMES",
    "gradient_accumulation_steps": "GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "GRADIENT_CLIPPING",
    "mixed_precision": "MIXED_PRECISION",
}
_DEEPSPEED_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_LOOKS_LIKE_JSON = re.compile(
    r"(?:\s|(?://|#)[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*(?:\w[\w ]*[=:]\s*)?\{"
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
        """The variables with which ``accelerate launch`` hands this config to a rank."""
        if stage is None and self.json is None and not self.settings:
            return {}
        settings = self.settings | ({} if stage is None else {"zero_stage": str(stage)})
        if self.stage is not None and self.json is None:  # so that the change of stage is noted
            settings["zero_stage"] = str(self.stage)
        found = {_VARIABLES[name]: value for name, value in settings.items() if name in _VARIABLES}
        if self.json is not None:
            (file := folder / "deepspeed.json").write_text(json.dumps(self.json))
            found["DEEPSPEED_CONFIG_FILE"] = str(file)
        return {f"ACCELERATE_{k}": v for k, v in (found | {"USE_DEEPSPEED": "true"}).items()}


def load(given: str | os.PathLike[str] | Mapping[str, Any] | None, cwd: Path) -> ConfigFile:
    if given is None:
        return ConfigFile()
    if isinstance(given, Mapping):
        return ConfigFile(json=_checked(json.loads(json.dumps(dict(given))), "config"))
    path = Path(given)
    try:
        text = pasted.unfenced(pasted.read(path))
        if not text.strip():
            raise ValueError("it is empty")
        if _LOOKS_LIKE_JSON.match(text) and not re.match(r"\s*deepspeed_config\s*:", text):
            content = deepspeed_json.parse(text)
            if "deepspeed_config" not in content:
                return ConfigFile(str(given), _checked(content, given), sources=(path,))
            settings = accelerate_yaml.settings_of(content)
        else:
            settings = accelerate_yaml.read(text)
    except ValueError as error:
        raise Zero3Error(f"{given}: {error}; give DeepSpeed JSON or accelerate YAML") from None
    if (pointed := settings.get("deepspeed_config_file", "none")) == "none":
        return ConfigFile(str(given), None, settings, (path,))
    # The path is the reporter's, so its last part beside the YAML will do.
    places = [cwd / pointed, path.parent / pointed, path.parent / re.split(r"[/\\]", pointed)[-1]]
    if not (file := next((place for place in places if place.is_file()), None)):
        raise Zero3Error(f"{given} points to {pointed}, which is missing; save it as {places[-1]}")
    return ConfigFile(str(given), _checked(deepspeed_json.read(file), file), settings, (path, file))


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
