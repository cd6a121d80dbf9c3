"""Runs a script once in a fresh world, and reaches the verdict on it."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pytest_zero3 import libraries
from pytest_zero3.frameworks.engines import EngineFacts, mismatch
from pytest_zero3.output.status import Status
from pytest_zero3.output.text import plural
from pytest_zero3.script import (
    diagnosis,
    ending,
    first_run,
    gradients,
    limits,
    listed,
    loaded,
    ungathered,
)
from pytest_zero3.script.advice import known
from pytest_zero3.script.advice.crashes import MERGE_FIX
from pytest_zero3.script.advice.situation import Situation
from pytest_zero3.script.command import project_roots
from pytest_zero3.script.launch import Launch
from pytest_zero3.script.needs import FRAMEWORKS
from pytest_zero3.script.options import Options
from pytest_zero3.script.plan import (
    TEXT_ALONE,
    WITHOUT_EXPERTS,
    WITHOUT_LIGER,
    WITHOUT_OWN_CODE,
    Plan,
)
from pytest_zero3.script.result import LaunchResult, RankResult
from pytest_zero3.script.safety.guard import Guard
from pytest_zero3.script.safety.ledger import Ledger
from pytest_zero3.script.saved import SavedWeights, check_saved
from pytest_zero3.script.verdict import Evidence, Verdict, decide, has_only_diverged
from pytest_zero3.script.written import Writes, move_aside, out_of_the_way, world_suffix
from pytest_zero3.settings import Settings
from pytest_zero3.world.launcher import Launcher
from pytest_zero3.world.messages import EngineBuilt, ScriptOrder
from pytest_zero3.world.rank_output import RankOutput
from pytest_zero3.world.records import JobResult

if TYPE_CHECKING:
    from pytest_zero3.stacks.environment import Environment

_ENTRY = "pytest_zero3.script.rank.main"
_CONFINE = "pytest_zero3.script.safety.confine"
_NOT_RUN = {
    WITHOUT_OWN_CODE: "the model's own code",
    WITHOUT_LIGER: "Liger",
    WITHOUT_EXPERTS: "the model's experts",
    TEXT_ALONE: "the vision tower",
}


@dataclass(frozen=True)
class Script:
    """A script, and all about its run but the world."""

    launch: Launch
    cwd: Path
    options: Options
    #: The stack to run in. None means the installed versions.
    environment: Environment | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    #: What becomes of the output folders that it makes, so that a later run cannot resume from
    #: them: they are kept, renamed after the world, or moved to the launcher's temporary folder.
    outputs: Literal["keep", "rename", "discard"] = "keep"
    #: What to call its runs, where a command has more than one script.
    label: str | None = None
    #: Whether a tiny run is tried again: without ZeRO after a crash or a NaN of no known cause,
    #: and with no parameter kept whole after a save of small ones alone.
    has_control: bool = False
    #: Whether the installed versions are the very ones that the user asks about.
    is_about_installed: bool = False
    #: See `Plan`.
    adds_packages: bool = False
    without: Sequence[str] = ()
    later_sources: Mapping[str, str] = field(default_factory=dict)
    #: The last checkpoint of an earlier command, for this one to resume from if it will.
    checkpoint: Path | None = None


class World(NamedTuple):
    """The last arguments of `run_script`."""

    stage: int | None
    size: int
    timeout: float


class _Control(NamedTuple):
    """How the same run went with one thing changed."""

    failure: ending.Failure | None
    saved: Sequence[SavedWeights]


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
    #: What it takes to run it again.
    script: Script
    world: World
    #: In a tiny run, what it made in the current folder, and elsewhere for its weights.
    made: Sequence[Path] = ()
    #: Whether its failure or its weights show a known bug.
    has_known_bug: bool = False
    #: Why it did not run to its end, also where a broken save is the verdict.
    failure: ending.Failure | None = None
    #: How many of a shell script's commands were started.
    commands: int = 1
    #: The traits of all of them.
    traits: frozenset[str] = frozenset()

    @property
    def title(self) -> str:
        stage = "" if self.stage is None else f"stage {self.stage}, "
        label = f"{self.script.label}, " if self.script.label else ""
        return label + stage + plural(self.world.size, "rank")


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


@dataclass(frozen=True)
class _Controls:
    """Runs the script again with one thing changed. What it ``made`` is set aside meanwhile."""

    launcher: Launcher
    script: Script
    world: World

    def without_zero(self, made: Sequence[Path], *, ends_at_save: bool = False) -> _Control:
        return self._run(made, 0, ends_at_save=ends_at_save)

    def with_none_whole(self, made: Sequence[Path]) -> _Control:
        return self._run(made, self.world.stage, keeps_none_whole=True)

    def _run(self, made: Sequence[Path], stage: int | None, **changes: Any) -> _Control:
        launcher, script, (_, size, timeout) = self.launcher, self.script, self.world
        with out_of_the_way(made), _planned(launcher, script, stage) as plan:
            plan = replace(plan, **changes)
            job = _run(launcher, script, plan, size, timeout, RankOutput(streamed=range(0)))
            writes, failure = Writes(plan), ending.failure_of("", job, ())
            has_left = plan.ends_at_save and 0 in (each.status for each in job.ranks)
            if failure and failure.waiting and has_left:
                failure = None  # The others only missed the rank that ended at its save.
            saved = [] if plan.ends_at_save else check_saved(writes, _situation(script, plan, job))
            discard(launcher, _made(plan, writes))
            return _Control(failure, saved)


def run_command(launcher: Launcher, script: Script, world: World, output: RankOutput) -> ScriptRun:
    """Run the launch itself, without the other commands of its shell script."""
    stage, size, timeout = world

    control = _Controls(launcher, script, world)
    with _planned(launcher, script, stage) as plan:
        job = _run(launcher, script, plan, size, timeout, output)
        if not first_run.wants_checkpoint(job):
            return _conclude(script, world, plan, job, control)
        first = _conclude(replace(script, outputs="discard"), world, plan, job, control)
    if not (checkpoint := first_run.last_checkpoint(first.launch.saved)):
        return first
    with _planned(launcher, replace(script, checkpoint=checkpoint), stage) as plan:
        job = _run(launcher, script, plan, size, timeout, output)
        return _conclude(script, world, plan, job, control, first.launch.saved)


def discard(launcher: Launcher, made: Sequence[Path]) -> None:
    """Move what a further run made to the launcher's temporary folder."""
    for path in filter(Path.exists, made):
        move_aside(path, "", launcher.new_folder("discarded"))


def _made(plan: Plan, writes: Writes) -> list[Path]:
    made = Guard(Ledger(plan.scratch), plan.cwd).made(writes.log.writes) if plan.tiny else []
    return [path for path in made if path != Path(plan.tmp).resolve()]


@contextlib.contextmanager
def _planned(launcher: Launcher, script: Script, stage: int | None) -> Iterator[Plan]:
    plan = script.options.plan(script.launch, script.cwd, stage, launcher.new_folder("script"))
    plan = replace(plan, adds_packages=script.adds_packages, without=list(script.without))
    roots = project_roots(script.cwd, script.cwd / script.launch.folder / script.launch.argv[0])
    plan = replace(plan, later_sources=dict(script.later_sources), projects=listed.projects(*roots))
    if script.checkpoint:
        steps = plan.steps and plan.steps + (first_run.step_of(script.checkpoint) or plan.steps)
        plan = replace(plan, checkpoint=str(script.checkpoint), steps=steps)
    if stack := script.environment:
        plan = replace(
            plan,
            torch=dict(stack.stack.reported).get("torch"),
            loads_any_class=limits.loads_any_class(stack.stack),
            has_lenient_scheduler=limits.has_lenient_scheduler(stack.stack),
            imports_dynamo_anywhere=limits.imports_dynamo_anywhere(stack.stack),
        )
    elif script.is_about_installed:
        plan = replace(plan, torch=libraries.version("torch"))
    try:
        yield plan
    finally:
        shutil.rmtree(plan.scratch, ignore_errors=True)


def _run(
    launcher: Launcher, script: Script, plan: Plan, size: int, timeout: float, output: RankOutput
) -> JobResult:
    ledger = Ledger(plan.scratch)
    ledger.begin()
    ledger.add(Path(plan.tmp).resolve())
    try:
        return launcher.run_script(_ENTRY, _order(script, plan), size, timeout, output)
    finally:
        if plan.tiny:
            Guard(ledger, plan.cwd).stamp()


def _order(script: Script, plan: Plan) -> ScriptOrder:
    stack, launch = script.environment, script.launch
    ours = script.options.config.variables(plan.stage, Path(plan.scratch))
    if stack:  # A project's checkout is what its reporter ran, and comes before its release.
        held = (limits.CORE - FRAMEWORKS).union(stack.chosen)
        stack = replace(stack, named=tuple(filter(held.__contains__, stack.named)))
    env = (stack.variables() if stack else {}) | launch.env | ({} if launch.has_deepspeed else ours)
    return {
        "kind": "script",
        "plan": plan.save(),
        "env": {**env, **script.env},
        "python": str(stack.python) if stack else None,
        "prepare": _CONFINE if plan.tiny else None,
    }


def _situation(script: Script, plan: Plan, job: JobResult) -> Situation:
    engines = [event for event in job.ranks[0].events if event["kind"] == "engine"]
    stage = plan.stage
    if stage is None and engines:  # A reference model's engine may come first, at stage 0.
        asked = script.launch.env.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "0")
        stage = max(each["stage"] for each in engines) or int(asked if asked.isdigit() else 0)
    elif stage is None and any(event["kind"] == "partitioning" for event in job.events()):
        stage = 3
    return Situation(
        script.environment.versions if script.environment else libraries.installed(),
        stage,
        len(job.ranks),
        job.device,
        engines,
        frozenset(w for event in job.events() if event["kind"] == "traits" for w in event["words"]),
    )


def _mismatch(situation: Situation) -> str | None:
    """Why none of the engines that were built counts, if so."""
    facts = [EngineFacts(e["stage"], e["size"], e["partitioned"]) for e in situation.engines]
    problems = [mismatch(each, situation.stage or 0, situation.size) for each in facts]
    return problems[0] if problems and all(problems) else None


def _conclude(
    script: Script,
    world: World,
    plan: Plan,
    job: JobResult,
    control: _Controls,
    saved_before: Sequence[SavedWeights] = (),
) -> ScriptRun:
    situation, kinds = _situation(script, plan, job), {event["kind"] for event in job.events()}
    writes, moved = Writes(plan), {}
    if script.outputs == "rename":
        moved = writes.set_aside(world_suffix(situation.stage, situation.size))
    elif script.outputs == "discard":
        moved = writes.set_aside("", Path(plan.tmp).parent)
    saved = (*saved_before, *check_saved(writes, situation))
    loads, made = tuple(loaded.collect(job.ranks)), _made(plan, writes)

    name = plan.argv[0] if plan.is_module else Path(plan.argv[0]).name
    failure = ending.failure_of(name, job, Ledger(plan.scratch).refusals())
    if failure:
        failure = diagnosis.with_cause(failure, situation, plan)
        if MERGE_FIX in failure.text:  # The merge did not pass in silence.
            loads = tuple(each for each in loads if each.action != "merged")
        if script.has_control and diagnosis.needs_control(failure) and not saved_before:
            at_stage_0 = control.without_zero(made, ends_at_save=not saved)
            failure = diagnosis.after_control(failure, at_stage_0.failure)
    has_trouble = bool(failure) or any(each.findings for each in saved)
    unfit = _mismatch(situation)
    empty = diagnosis.looks_empty(job, situation, has_trouble=has_trouble)
    doubt = unfit if "started" in kinds else diagnosis.why_no_zero(plan, script.launch)
    doubt = doubt or (first_run.NEVER_RESUMED if "checkpoint_wanted" in kinds else None)
    trained, checks_itself = "stepped" in kinds, script.options.checks_itself
    evidence = Evidence(failure, saved, doubt, loads, trained, checks_itself, bool(empty))
    evidence = replace(
        evidence, gradients=diagnosis.as_on_gpus(gradients.check(job.ranks), situation)
    )
    bugs = diagnosis.bugs_in_weights(evidence, situation)
    if script.has_control and has_only_diverged(saved) and not (failure or bugs or saved_before):
        evidence = replace(evidence, diverges=has_only_diverged(control.without_zero(made).saved))
    is_sound = decide(evidence).apart_from_gradients.status == Status.SOUND
    if script.has_control and is_sound and ungathered.is_suspected(saved) and not saved_before:
        again = control.with_none_whole(made).saved
        saved = tuple(ungathered.warned(each, again) for each in saved)
        evidence = replace(evidence, saved=saved)
    verdict = decide(evidence)
    not_run = [words for trait, words in _NOT_RUN.items() if trait in situation.traits]
    if verdict.status == Status.SOUND and not_run:
        summary = f"{verdict.summary}, but {' and '.join(not_run)} did not run"
        verdict = replace(verdict, summary=summary)
    elif verdict.failure and diagnosis.needs_own_code(verdict.failure, situation.traits):
        verdict = replace(verdict, summary=f"{verdict.summary}, and may need the model's own code")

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
        adaptations=tuple(dict.fromkeys([*script.launch.notes, *adaptations])),
        saved=saved,
        _verdict=verdict,
        loaded=loads,
        advice=(*empty, *diagnosis.advice(evidence, bugs, situation, writes.log, plan)),
        gradients=evidence.gradients,
    )
    stage, engines = situation.stage, situation.engines
    bugs = known.behind(evidence.gradients.findings, situation) if verdict.otherwise else bugs
    is_known = bool(bugs or (failure and failure.is_known_bug))
    run = ScriptRun(launch, verdict, job, stage, engines, unfit, moved, script, world, made)
    return replace(run, has_known_bug=is_known, failure=failure, traits=situation.traits)
