"""Runs a script again with one thing changed, and says what became of its fault."""

from __future__ import annotations

import ast
import difflib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.status import Status
from pytest_zero3.output.text import first_line
from pytest_zero3.script import lacking, splice
from pytest_zero3.script.ending import Failure
from pytest_zero3.script.launch import Launch
from pytest_zero3.script.limits import CORE, UNUSABLE
from pytest_zero3.script.loaded import LoadedWeights
from pytest_zero3.script.narrowing.search import Answer
from pytest_zero3.script.run import Script, ScriptRun, discard
from pytest_zero3.script.saved import SavedWeights
from pytest_zero3.script.sequence import run_script
from pytest_zero3.stacks import index
from pytest_zero3.stacks.distributions import Distribution
from pytest_zero3.stacks.environment import Builder, Environment
from pytest_zero3.stacks.spec import Override
from pytest_zero3.weights.findings import has_error
from pytest_zero3.world.launcher import Launcher
from pytest_zero3.world.rank_output import RankOutput

#: What differs between two runs that fail alike: paths, addresses and numbers.
_NOISE = re.compile(r"/[^\s'\":,)]+|0x[0-9a-f]+|-?\d[\d.e+-]*")
#: Two messages of so many words are one error, if that share of them agrees.
_LONG, _ALIKE = 12, 0.85
_OUT_OF_TIME = "The time ran out; --narrow SECONDS gives more."
#: The seconds that a trial may go on past the deadline.
_GRACE = 60
#: Trials are made on so many ranks if the fault shows there too, as ranks share this machine.
_FEW_RANKS = 2
_UNCHANGED = (None, frozenset[str]())
_SAVER = re.compile(r"_?save(_\w+)?")
_CALLED = re.compile(r"([\w.]+)\(\) (got|takes|missing) ")
_PROGRESS = {"started", "engine", "stepped"}


class Backport(NamedTuple):
    """A library's release with the fault, and one without, from which it gets some functions."""

    library: str
    bad: str
    good: str


class Stop(Exception):
    """No further trial is to be made, for the reason that the message gives."""


def _words(failure: Failure) -> list[str]:
    said = "" if failure.type == "Timeout" else failure.message.strip().partition("\n")[0]
    # Ranks that race for a file fail now on one path, now on another.
    said = said.partition(":")[0] if said.startswith("[Errno") else said
    return _NOISE.sub("", said).split()


def is_same_error(first: Failure, second: Failure) -> bool:
    """Releases reword a long message. In a short one, each word may tell another fault."""
    words = _words(first), _words(second)
    is_long = min(map(len, words)) >= _LONG
    is_alike = is_long and difflib.SequenceMatcher(None, *words).ratio() >= _ALIKE
    return first.type == second.type and (is_alike or words[0] == words[1])


def _is_same_trouble(*runs: ScriptRun) -> bool:
    first, second = (each.verdict.failure for each in runs)
    if first or second:
        return bool(first and second and is_same_error(first, second))
    codes = [_codes(each.launch.loaded) | _codes(each.launch.saved) for each in runs]
    return codes[0] == codes[1]


def _codes(weights: Iterable[LoadedWeights | SavedWeights]) -> set[str]:
    return {found.code for each in weights for found in each.findings if has_error([found])}


def _loads(run: ScriptRun) -> list[LoadedWeights]:
    return [each for each in run.launch.loaded if each.action == "loaded"]


def _is_in_loads_alone(run: ScriptRun) -> bool:
    others = _codes(each for each in run.launch.loaded if each.action != "loaded")
    others |= _codes(run.launch.saved)
    return bool(_codes(_loads(run))) and not (run.verdict.failure or others)


def in_short(failure: Failure) -> str:
    return first_line(f"{failure.type}: {failure.message.strip()}")


def _progress(run: ScriptRun) -> set[str]:
    return _PROGRESS.intersection(event["kind"] for event in run.job.events())


def _is_past(faulty: ScriptRun, trial: ScriptRun) -> bool:
    """Whether the trial built an engine, trained or saved, where the faulty run never got to."""
    if trial.mismatch:
        return False
    further = _progress(trial) - _progress(faulty) - {"started"}
    return bool(further) or ("stepped" in _progress(trial) and _has_returned(faulty, trial))


def _has_returned(faulty: ScriptRun, trial: ScriptRun) -> bool:
    """The faulty run failed in a save, and the trial made all its saves and failed in none."""
    before, after = (run.verdict.failure for run in (faulty, trial))
    has_saved = 0 < len(trial.launch.saved) >= len(faulty.launch.saved)
    is_elsewhere = after and after.stack and not _is_saving(after)
    return bool(before and _is_saving(before) and is_elsewhere and has_saved)


def _is_saving(failure: Failure) -> bool:
    return any(_SAVER.fullmatch(frame[2]) for frame in failure.stack)


def compare(faulty: ScriptRun, trial: ScriptRun) -> Answer:
    """A fault is gone from a run that reached its end, and did all that the faulty one did.

    A crash before the first engine or step is also gone from one that got there, whatever it met
    later, a crash in a save from one that saved, and a wrong load from one that loaded.
    """
    if not faulty.verdict.otherwise:
        trial = replace(trial, verdict=trial.verdict.apart_from_gradients)
    elif (gradients := trial.launch.gradients).steps >= faulty.launch.gradients.steps:
        return Answer.SAME if gradients.findings else Answer.GONE
    else:
        return Answer.SAME if has_error(gradients.findings) else Answer.UNKNOWN
    if _is_in_loads_alone(faulty) and len(_loads(trial)) >= len(_loads(faulty)):
        if not (codes := _codes(_loads(trial))):
            return Answer.GONE
        return Answer.SAME if codes == _codes(_loads(faulty)) else Answer.UNKNOWN
    has_trouble = trial.verdict.failure or trial.verdict.status == Status.FAULT
    if has_trouble and _is_same_trouble(faulty, trial):
        return Answer.SAME
    if trial.commands < faulty.commands:
        return Answer.UNKNOWN
    if faulty.verdict.failure and _is_past(faulty, trial):
        return Answer.GONE
    if trial.launch.failure or trial.mismatch or _progress(faulty) - _progress(trial):
        return Answer.UNKNOWN
    if faulty.verdict.failure:
        return Answer.GONE
    has_saved = trial.launch.saved or not faulty.launch.saved
    return Answer.GONE if has_saved and trial.verdict.status == Status.SOUND else Answer.UNKNOWN


def _companions(requirement: str, trial: ScriptRun) -> list[str]:
    """The packages that are too old for a later release, though neither declares such a bound.

    One lacks a name that the other imports. Each is given as of that release's day.
    """
    name = Requirement(requirement).name
    used = trial.script.environment.versions if trial.script.environment else {}
    said = lacking.complaints([trial])
    demanded = {Requirement(each).name for each in lacking.requirements(said, used, ())}
    too_old = lacking.outgrown(said) | lacking.too_old(said) | demanded
    if name in lacking.too_old(said) and trial.verdict.failure:
        too_old |= lacking.importer(trial.verdict.failure)
    too_old &= used.keys() - UNUSABLE - {name}
    day = index.earliest(Requirement(requirement)).date if too_old else None
    newest = {each: index.final_releases(each, day)[-1:] for each in too_old if day}
    return [f"{k}=={v}" for k in sorted(newest) for v in newest[k] if v > Version(used[k])]


def _miscalled(trial: ScriptRun, bad: Distribution, sources: Mapping[str, str]) -> Iterator[str]:
    """The changed functions that could not start, as they were called in the later way."""
    failure = trial.verdict.failure
    if called := failure and failure.type == "TypeError" and _CALLED.match(failure.message):
        for file in sorted(sources.keys() & bad.files.keys()):
            texts = [path.read_bytes() for path in (bad.site / file, Path(sources[file]))]
            if f"def {called[1].rpartition('.')[2]}(".encode() in texts[0]:
                names = splice.changed(*map(ast.parse, texts)).keys() & {called[1]}
                yield from (f"{file}:{name}" for name in names)


class Trials:
    """The trials on one faulty run. None is made twice, and none begins after the deadline."""

    def __init__(
        self,
        launcher: Launcher,
        faulty: ScriptRun,
        builder: Builder,
        launch_in: Callable[[Environment], Launch],
        seconds: float,
        say: Callable[[str], None],
    ) -> None:
        self._launcher, self._faulty, self._builder = launcher, faulty, builder
        self._launch_in, self._say = launch_in, say
        self._deadline = time.monotonic() + seconds
        #: The number of ranks in each trial, and of trials made.
        self.size, self.count = faulty.world.size, 0
        #: By the requirement that was added, if any, and the names in the plan's `without`.
        self.outcomes: dict[tuple[str | None, frozenset[str]], Answer] = {}
        #: For each requirement with which the fault is gone, how the run fails later, if it does.
        self.fail_later: dict[str | None, Failure] = {}
        #: The other packages that each requirement changed.
        self._forced: dict[str, Sequence[str]] = {}
        #: The functions that differ between a backport's two releases and have run, in that order.
        self.ran: dict[Backport, dict[str, None]] = defaultdict(dict)
        self._stacks: dict[str, tuple[Environment, Launch]] = {}
        self._backported: dict[tuple[Backport, frozenset[str]], Answer] = {}

    @property
    def is_smaller(self) -> bool:
        return self.size < self._faulty.world.size

    def without(self, names: Sequence[str]) -> Answer:
        shown = ", ".join(names) if len(names) <= 3 else f"{len(names)} settings"
        return self._outcome(None, frozenset(names), f"without {shown}")

    def with_true_sizes(self, lines: Sequence[str]) -> Answer:
        shown = lines[0] if len(lines) == 1 else f"{len(lines)} lines"
        return self._outcome(None, frozenset(lines), f"with true sizes at {shown}")

    def with_release(self, name: str, version: str) -> Answer:
        return self._outcome(f"{name}=={version}", frozenset(), f"with {name} {version}")

    def _stack_of(self, library: str, version: str) -> tuple[Environment, Launch]:
        first = self._faulty.script
        assert first.environment
        return self._stacks.get(f"{library}=={version}", (first.environment, first.launch))

    def brought_by(self, name: str, version: str) -> dict[str, str]:
        """The other libraries that a trial of that release changed, with their versions."""
        used = self._stack_of(name, version)[0].versions
        forced = CORE.intersection(self._forced[f"{name}=={version}"], used)
        return {each: used[each] for each in sorted(forced)}

    def sides(self, backport: Backport) -> list[Distribution]:
        """The bad release and the good one, as earlier trials installed them."""
        library, *versions = backport
        return [self._stack_of(library, each)[0].installed[library] for each in versions]

    def with_backport(self, backport: Backport, names: Sequence[str]) -> Answer:
        if (key := (backport, frozenset(names))) not in self._backported:
            self._require_time()
            bad, good = self.sides(backport)
            sources = {
                file: str(good.site / file)
                for file, digest in good.files.items()
                if file.endswith(".py") and bad.files.get(file) != digest
            }
            stack, launch = self._stack_of(backport.library, backport.bad)
            script = replace(self._script(names), environment=stack, later_sources=sources)
            run = self._run(replace(script, launch=launch))
            events = run.job.events()
            self.ran[backport] |= dict.fromkeys(e["name"] for e in events if e["kind"] == "ran")
            self.ran[backport] |= dict.fromkeys(_miscalled(run, bad, sources))
            self._backported[key] = compare(self._faulty, run)
            shown = names[0].partition(":")[2] if len(names) == 1 else f"{len(names)} functions"
            label = f"with {shown if names else 'only the new names'} from {backport.good}"
            self._tell(label, self._backported[key], run)
        return self._backported[key]

    def _require_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise Stop(_OUT_OF_TIME)

    def _outcome(self, requirement: str | None, names: frozenset[str], label: str) -> Answer:
        if (key := (requirement, names)) not in self.outcomes:
            if not self.outcomes:
                self._say(
                    "\nthe verdict stands; trying what the fault needs (--narrow 0 skips this)"
                )
                self._shrink()
            self._require_time()
            outcome = self._make(requirement, names, label)
            if outcome is Answer.GONE:
                self._confirm()
            self.outcomes[key] = outcome
        return self.outcomes[key]

    def _shrink(self) -> None:
        if self.size > _FEW_RANKS:
            self.size = _FEW_RANKS
            if self._make(*_UNCHANGED, f"on {self.size} ranks") is Answer.SAME:
                self.outcomes[_UNCHANGED] = Answer.SAME
            else:
                self.size = self._faulty.world.size

    def _confirm(self) -> None:
        """Of a fault that comes and goes, any trial could seem the cure."""
        if _UNCHANGED not in self.outcomes:
            self.outcomes[_UNCHANGED] = self._make(*_UNCHANGED, "with nothing changed")
        if self.outcomes[_UNCHANGED] is not Answer.SAME:
            raise Stop("The fault did not come again with nothing changed, so it may be a race.")

    def _make(
        self, requirement: str | None, names: frozenset[str], label: str, along: Sequence[str] = ()
    ) -> Answer:
        """``along`` are releases of other libraries, without which ``requirement`` cannot run."""
        script = self._script(names)
        try:
            if requirement and script.environment:
                stack, launch = self._over(script.environment, requirement, along)
                script = replace(script, environment=stack, launch=launch)
        except Zero3Error as error:
            self._say(f"  {label}: cannot be built ({first_line(str(error))})")
            return Answer.UNKNOWN
        outcome = compare(self._faulty, run := self._run(script))
        if outcome is Answer.UNKNOWN and requirement and time.monotonic() < self._deadline:
            more = [each for each in _companions(requirement, run) if each not in along]
            if more:
                label = f"{label} and {', '.join(more).replace('==', ' ')}"
                return self._make(requirement, names, label, [*along, *more])
        if (failure := run.verdict.failure) and outcome is Answer.GONE:
            self.fail_later[requirement] = failure
        self._tell(label, outcome, run)
        return outcome

    def _script(self, names: Iterable[str]) -> Script:
        script, self.count = self._faulty.script, self.count + 1
        return replace(script, outputs="keep", has_control=False, without=sorted(names))

    def _run(self, script: Script) -> ScriptRun:
        world, left = self._faulty.world, self._deadline + _GRACE - time.monotonic()
        world = world._replace(size=self.size, timeout=min(world.timeout, max(left, 1)))
        run = run_script(self._launcher, script, *world, RankOutput(streamed=range(0)))
        discard(self._launcher, run.made)
        if run.launch.timed_out and time.monotonic() > self._deadline + _GRACE:
            raise Stop(_OUT_OF_TIME)
        return run

    def _tell(self, label: str, outcome: Answer, run: ScriptRun) -> None:
        words = {Answer.SAME: "the same fault", Answer.GONE: "the fault is gone"}
        said = words.get(outcome, "no answer, as the run went otherwise")
        if (failure := run.verdict.failure) and outcome is Answer.GONE:
            said += ", and the run fails later"
        elif failure and outcome is Answer.UNKNOWN:
            said += f" ({in_short(failure)})"
        self._say(f"  {label}: {said}")

    def _over(
        self, base: Environment, requirement: str, along: Sequence[str]
    ) -> tuple[Environment, Launch]:
        stack = self._builder.override(base, [*map(Override.parse, [requirement, *along])])
        self._forced[requirement] = [*stack.forced, *(each.partition("==")[0] for each in along)]
        # What was adapted for a release too old to run stays so, or two things would change.
        self._stacks[requirement] = replace(stack, changes=base.changes), self._launch_in(stack)
        return self._stacks[requirement]
