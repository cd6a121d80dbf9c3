"""How a script is adapted. ``zero3 run``, ``zero3 bisect`` and ``zero_launch`` share this."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_zero3.adapt.ledger import Ledger
from pytest_zero3.adapt.plan import Plan
from pytest_zero3.errors import Zero3Error
from pytest_zero3.repro.config_file import ConfigFile
from pytest_zero3.world.wire import Message

if TYPE_CHECKING:
    from pytest_zero3.stacks.environment import Environment

TINY_STEPS = 3


@dataclass(frozen=True)
class Options:
    config: ConfigFile = field(default_factory=ConfigFile)
    tiny: bool = False
    #: None: `TINY_STEPS` in a tiny run, else as with 0, which is no cap.
    steps: int | None = None
    models: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.models and not self.tiny:
            raise Zero3Error("a stand-in model is a tiny one; add --tiny (tiny=True)")
        if self.steps is not None and self.steps < 0:
            raise Zero3Error(f"{self.steps} is no number of steps; give 1 or more, or 0 for no cap")

    def job(
        self,
        argv: Sequence[object],
        cwd: Path,
        stage: int | None,
        folder: Path,
        environment: Environment | None = None,
    ) -> Message:
        """The order for every rank. ``folder`` is new, and becomes the run's own."""
        scratch, tmp = folder / "scratch", folder / "tmp"
        scratch.mkdir()
        tmp.mkdir()
        ledger = Ledger(str(scratch))
        ledger.begin()
        ledger.add(tmp.resolve())
        plan = Plan(
            scratch=f"{scratch}{os.sep}",
            started=scratch.stat().st_mtime_ns,
            stage=stage,
            config=self.config.for_deepspeed(),
            config_name=self.config.name,
            tiny=self.tiny,
            steps=TINY_STEPS * self.tiny if self.steps is None else self.steps,
            models=dict(self.models),
        )
        script, *args = map(str, argv)
        job: dict[str, Any] = {
            "argv": [script, *(arg.replace("{tmp}", str(tmp)) for arg in args)],
            "cwd": str(cwd),
            "tmp": str(tmp),
            "env": self.config.variables(stage, scratch),
            "python": str(environment.python) if environment else None,
            "plan": asdict(plan),
        }
        job["env"] |= environment.variables() if environment else {}
        return job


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
