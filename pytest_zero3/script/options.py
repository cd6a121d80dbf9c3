"""The options that say how a script is adapted."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_zero3.configs.config_file import ConfigFile
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.plan import Plan

TINY_STEPS = 3


@dataclass(frozen=True)
class Options:
    config: ConfigFile = field(default_factory=ConfigFile)
    tiny: bool = False
    #: The step limit, where 0 means none. The default is `TINY_STEPS` in a tiny run, else none.
    steps: int | None = None
    models: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.models and not self.tiny:
            raise Zero3Error("a stand-in model is a tiny one; add --tiny (tiny=True)")
        if self.steps is not None and self.steps < 0:
            raise Zero3Error(f"{self.steps} is no number of steps; give 1 or more, or 0 for no cap")

    def plan(self, argv: Sequence[object], cwd: Path, stage: int | None, folder: Path) -> Plan:
        """Make the plan for one run. ``folder`` is new, and becomes that run's own."""
        scratch, tmp = folder / "scratch", folder / "tmp"
        scratch.mkdir()
        tmp.mkdir()
        script, *args = map(str, argv)
        config = self.config.for_deepspeed()
        usual_steps = TINY_STEPS if self.tiny else 0
        return Plan(
            argv=[script, *(arg.replace("{tmp}", str(tmp)) for arg in args)],
            cwd=str(cwd),
            scratch=f"{scratch}{os.sep}",
            tmp=str(tmp),
            started=scratch.stat().st_mtime_ns,
            stage=stage,
            config=config,
            config_file=self.config.name and os.path.abspath(self.config.name),
            config_name=self.config.name or (None if config is None else "the given config"),
            tiny=self.tiny,
            steps=usual_steps if self.steps is None else self.steps,
            models=dict(self.models),
        )


def parse_models(texts: Sequence[str]) -> dict[str, str]:
    models = {}
    for text in texts:
        name, _, kind = (part.strip() for part in text.rpartition("="))
        if not (name and re.fullmatch(r"[\w-]+", kind)):
            raise Zero3Error(
                f"--model {text}: write NAME=MODEL_TYPE, as in meta-llama/Llama-3.1-8B=llama"
            )
        models[name] = kind
    return models
