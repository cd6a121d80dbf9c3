"""One run of a script for ``zero3 run``: a world with no pytest around it, and its verdict."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_zero3.frameworks.engines import EngineFacts
from pytest_zero3.repro.result import LaunchResult, conclude, engines_of, events
from pytest_zero3.weights.findings import has_error
from pytest_zero3.world import devices
from pytest_zero3.world.console import Console
from pytest_zero3.world.job import Job, Rules
from pytest_zero3.world.records import JobResult
from pytest_zero3.world.torchrun import Torchrun
from pytest_zero3.world.wire import Message

Status = Literal["sound", "fault", "no verdict"]

_CANNOT_RUN = {"ImportError", "SyntaxError", "Zero3Error"}
#: Before any engine is built, these mean a missing file, model or data set.
_MISSING_INPUT = {"OSError", "HFValidationError"}
_USAGE_STATUS = 2


@dataclass
class Run:
    #: As asked for. Without that, the first engine's.
    stage: int | None
    size: int
    device: str
    launch: LaunchResult
    engines: list[tuple[EngineFacts, dict[str, Any]]]
    shims: list[str]
    #: Whether it failed for want of something, and not by a fault.
    could_not_run: bool
    #: Where output folders were moved to, before the next run.
    moved: dict[Path, Path] = field(default_factory=dict)

    @property
    def title(self) -> str:
        stage = "" if self.stage is None else f"stage {self.stage}, "
        return f"{stage}{self.size} rank{'s' * (self.size > 1)}"

    def set_aside(self) -> None:
        if self.launch._writes:
            self.moved = self.launch._writes.set_aside(f"-zero{self.stage}-ws{self.size}")

    def verdict(self) -> tuple[Status, str]:
        launch = self.launch
        broken = sum(has_error(saved.findings) for saved in launch.saved)
        if launch.failure and self.could_not_run:
            return "no verdict", "the script could not be run"
        if launch.failure:
            return "fault", "the script hung" if launch.timed_out else "the script crashed"
        if broken:
            return "fault", f"{broken} of {len(launch.saved)} saved sets of weights broken"
        if not launch.saved:
            return "no verdict", "nothing was saved"
        if any(saved.problem for saved in launch.saved):
            return "no verdict", "some of what was saved cannot be read"
        if launch._doubt:
            return "no verdict", launch._doubt
        return "sound", "all that was saved is whole"


def run(
    job: Message, size: int, device: str, timeout: float, streamed: Container[int], folder: Path
) -> Run:
    setup = {"launch": "cold", "child": "script", "device": device}
    with devices.visible(size if device == "cuda" else 0) as variables:
        torchrun = Torchrun(size, device, setup, folder, None)
        try:
            watch = Job(torchrun, Rules(timeout, is_script=True), Console(streamed))
            result = watch.run(job | {"env": job["env"] | variables})
        finally:
            torchrun.stop()
    engines, stage = engines_of(result), job["plan"]["stage"]
    launch = conclude(job, result)
    return Run(
        stage=engines[0][0].stage if stage is None and engines else stage,
        size=size,
        device=device,
        launch=launch,
        engines=engines,
        shims=list(dict.fromkeys(each["name"] for each in events(result, "shim"))),
        could_not_run=launch._was_refused or _could_not_run(result),
    )


def _could_not_run(result: JobResult) -> bool:
    if result.fault and result.fault.type == "Crash":  # of torchrun or a host, not of the script
        return True
    early = not events(result, "engine")
    excuses = _CANNOT_RUN | (_MISSING_INPUT if early else set())
    return any(
        not record.began
        or (record.raised and excuses.intersection(record.raised["kinds"]))
        or (record.raised and record.raised["ours"])
        or (early and record.status == _USAGE_STATUS)
        for record in result.ranks
    )
