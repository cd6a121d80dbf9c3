"""Runs a script once in a fresh world, and reaches the verdict on it."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pytest_zero3.frameworks.engines import EngineFacts, mismatch
from pytest_zero3.output.text import plural
from pytest_zero3.script import ending
from pytest_zero3.script.options import Options
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.result import LaunchResult, RankResult
from pytest_zero3.script.safety.guard import Guard
from pytest_zero3.script.safety.ledger import Ledger
from pytest_zero3.script.saved import check_saved
from pytest_zero3.script.verdict import Verdict, decide
from pytest_zero3.script.written import Writes
from pytest_zero3.settings import Settings
from pytest_zero3.world.launcher import Launcher
from pytest_zero3.world.messages import EngineBuilt, ScriptOrder
from pytest_zero3.world.rank_output import RankOutput
from pytest_zero3.world.records import JobResult

if TYPE_CHECKING:
    from pytest_zero3.stacks.environment import Environment

_ENTRY = "pytest_zero3.script.rank.main"
_CONFINE = "pytest_zero3.script.safety.confine"


@dataclass(frozen=True)
class Script:
    """A script, and all about its run but the world."""

    #: Its path and arguments.
    argv: Sequence[object]
    cwd: Path
    options: Options
    #: The stack to run in. None means the installed versions.
    environment: Environment | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    #: What becomes of the output folders that it makes, so that a later run cannot resume from
    #: them: they are kept, renamed after the world, or moved to the launcher's temporary folder.
    outputs: Literal["keep", "rename", "discard"] = "keep"


@dataclass(frozen=True)
class ScriptRun:
    """One finished run. `launch` is the part that ``zero_launch`` gives to a test."""

    launch: LaunchResult
    verdict: Verdict
    job: JobResult
    #: As asked for or, failing that, the first engine's.
    stage: int | None
    #: The engines that rank 0 built, and why none of them counts, if so.
    engines: Sequence[EngineBuilt]
    mismatch: str | None
    #: The old and new path of each output folder that was moved.
    moved: Mapping[Path, Path]

    @property
    def title(self) -> str:
        stage = "" if self.stage is None else f"stage {self.stage}, "
        return stage + plural(len(self.job.ranks), "rank")


@contextlib.contextmanager
def own_launcher(settings: Settings, keeps_tmp: bool) -> Iterator[Launcher]:
    """A launcher outside pytest. With ``keeps_tmp``, what a script left in ``{tmp}`` stays."""
    base = Path(tempfile.mkdtemp(prefix="zero3-run-"))
    launcher = Launcher(settings, lambda: base)
    try:
        launcher.meet_nodes()
        yield launcher
    finally:
        launcher.close()
        kept = {file.parents[1] for file in base.glob("*/tmp/*") if keeps_tmp}
        for folder in set(base.iterdir()) - kept if kept else [base]:
            shutil.rmtree(folder, ignore_errors=True)


def run_script(
    launcher: Launcher,
    script: Script,
    stage: int | None,
    size: int,
    timeout: float,
    output: RankOutput,
) -> ScriptRun:
    """Run it on ``size`` ranks. A ``stage`` replaces the one in the script's own config."""
    folder = launcher.new_folder("script")
    plan = script.options.plan(script.argv, script.cwd, stage, folder)
    try:
        ledger = Ledger(plan.scratch)
        ledger.begin()
        ledger.add(Path(plan.tmp).resolve())
        try:
            job = launcher.run_script(_ENTRY, _order(script, plan), size, timeout, output)
        finally:
            if plan.tiny:
                Guard(ledger, plan.cwd).stamp()
        return _conclude(script, plan, job, ledger.refusals(), folder)
    finally:
        shutil.rmtree(plan.scratch, ignore_errors=True)


def _order(script: Script, plan: Plan) -> ScriptOrder:
    stack = script.environment
    env = script.options.config.variables(plan.stage, Path(plan.scratch))
    return {
        "kind": "script",
        "plan": plan.save(),
        "env": {**env, **(stack.variables() if stack else {}), **script.env},
        "python": str(stack.python) if stack else None,
        "prepare": _CONFINE if plan.tiny else None,
    }


def _conclude(
    script: Script, plan: Plan, job: JobResult, refusals: list[str], folder: Path
) -> ScriptRun:
    size = len(job.ranks)
    engines = [event for event in job.ranks[0].events if event["kind"] == "engine"]
    stage = engines[0]["stage"] if plan.stage is None and engines else plan.stage
    facts = [EngineFacts(each["stage"], each["size"], each["partitioned"]) for each in engines]
    problems = [mismatch(each, stage or 0, size) for each in facts]
    unfit = problems[0] if problems and all(problems) else None
    doubt = unfit if engines else "DeepSpeed never ran; give --config or --zero-stage"

    writes, moved = Writes(job, plan), {}
    if script.outputs == "rename":
        moved = writes.set_aside(f"-zero{stage}-ws{size}")
    elif script.outputs == "discard":
        moved = writes.set_aside("", folder)
    saved = tuple(check_saved(writes))

    failure = ending.failure_of(Path(plan.argv[0]).name, job, refusals)
    verdict = decide(failure, saved, doubt)
    ranks = tuple(
        RankResult(each.rank, ending.returncode(each), each.text("stdout"), each.text("stderr"))
        for each in job.ranks
    )
    adaptations = (event["text"] for event in job.events() if event["kind"] == "adapted")
    launch = LaunchResult(
        ranks,
        returncode=failure.returncode if failure else 0,
        failure=failure.text if failure else None,
        timed_out=bool(job.fault and job.fault.type == "Timeout"),
        adaptations=tuple(dict.fromkeys(adaptations)),
        saved=saved,
        _verdict=verdict,
    )
    return ScriptRun(launch, verdict, job, stage, engines, unfit, moved)
