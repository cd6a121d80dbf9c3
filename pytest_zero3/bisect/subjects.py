"""What a probe runs: tests under pytest, or a script in a world."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pytest_zero3 import __version__
from pytest_zero3.bisect.verdict import NOTHING_SAVED, ONLY_LOADED, Observation, Outcome
from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.console import Console
from pytest_zero3.output.status import Status
from pytest_zero3.output.text import first_line, plain
from pytest_zero3.script.command import Command
from pytest_zero3.script.ending import BEFORE_ZERO, CPU_BUG
from pytest_zero3.script.launch import Launch
from pytest_zero3.script.options import Options
from pytest_zero3.script.resolve import resolve
from pytest_zero3.script.run import Script, ScriptRun, own_launcher
from pytest_zero3.script.sequence import run_script
from pytest_zero3.settings import Settings
from pytest_zero3.stacks import arguments, layout
from pytest_zero3.stacks.cache import digest
from pytest_zero3.stacks.environment import Environment
from pytest_zero3.stacks.imports import ImportLog
from pytest_zero3.stacks.runner import run_pytest
from pytest_zero3.weights.findings import has_error
from pytest_zero3.world.rank_output import RankOutput
from pytest_zero3.world_ids import world_id

_MESSAGE_LIMIT = 4000


class Subject(Protocol):
    def fingerprint(self) -> str:
        """A digest of the subject's arguments and files, so that an edit starts a new log."""

    def observe(self, environment: Environment, package: str, console: Console) -> Observation:
        """Run it once. ``package`` is the one that is varied."""


def _contents(paths: Iterable[Path]) -> list[str]:
    files = (f for path in paths for f in (sorted(path.rglob("*.py")) if path.is_dir() else [path]))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]


@dataclass(frozen=True)
class Tests:
    """pytest with these arguments. With ``echo``, its output is shown."""

    args: Sequence[str]
    echo: bool = False

    def fingerprint(self) -> str:
        paths = arguments.parse(self.args).files() or [layout.PACKAGE / "suite"]
        return digest(__version__, self.args, _contents(paths))

    def observe(self, environment: Environment, package: str, console: Console) -> Observation:
        args = [*self.args, "--runxfail"]
        run = run_pytest(environment, args, progress=console.tests, echo=self.echo)
        tests = {test["nodeid"]: _of_test(test) for test in run.tests}
        return Observation(tests, run.problem(), run.imported.get(package))


def _of_test(test: dict[str, Any]) -> Outcome:
    if test["outcome"] in ("passed", "fixed"):
        return Outcome("passed")
    if failure := test["failure"]:
        return _failed(failure["phase"], failure["type"] or "", failure["message"] or "")
    return Outcome("skipped", message=test["reason"] or "")


def _failed(phase: str, kind: str, message: str) -> Outcome:
    return Outcome("failed", phase, kind, plain(message)[:_MESSAGE_LIMIT])


@dataclass(frozen=True)
class ScriptInWorlds:
    """A script, once for each stage and size of the settings. Each run counts as one test."""

    posted: Command
    options: Options
    settings: Settings
    #: The plugin's options that were given or follow from ``--config``, by flag.
    chosen: Collection[str]
    echo: bool = False

    def fingerprint(self) -> str:
        commands = self.posted.sequence
        named = (each.folder / w.rpartition("=")[2] for each in commands for w in each.words[1:])
        files = [file for each in commands for file in each.python_files(Path.cwd())]
        files += self.options.config.sources
        files += [each for each in named if each.suffix in (".json", ".yaml", ".yml")]
        files += map(Path, self.options.data.values())
        return digest(__version__, self.posted, self.options, self.settings, _contents(files))

    def _worlds(self, launch: Launch) -> list[tuple[int | None, int]]:
        """A launcher's command line has its own stage and size, unless options say otherwise."""
        has_stage = self.posted.launcher and "--zero-stage" not in self.chosen
        has_size = self.posted.launcher and "--zero-world-size" not in self.chosen
        stages: Sequence[int | None] = [None] if has_stage else self.settings.stage
        sizes = [launch.size] if has_size else self.settings.world_size
        return [(stage, size) for size in sizes for stage in stages]

    def observe(self, environment: Environment, package: str, console: Console) -> Observation:
        try:
            launch = resolve(self.posted, self.options, Path.cwd(), environment)
        except Zero3Error as error:
            return Observation(problem=str(error))
        name, worlds = Path(launch.argv[0]).name, self._worlds(launch)
        tests: dict[str, Outcome] = {}
        farewells = []
        with own_launcher(self.settings, keeps_tmp=False) as launcher:
            log = ImportLog(environment, launcher.new_folder("imports"))
            script = Script(launch, Path.cwd(), self.options, environment, log.variables, "discard")
            for stage, size in worlds:
                console.tests(f"{len(tests)}/{len(worlds)}")
                output = RankOutput(streamed=range(size if self.echo else 0))
                run = run_script(launcher, script, stage, size, self.settings.timeout, output)
                world = f"ws{size}" if stage is None else world_id(stage, size)
                tests[f"{name}[{world}]"] = _of_script(run, self.options.checks_itself)
                # A test of their own, as both ends of another regression may train wrongly.
                if run.verdict.otherwise:
                    failed = _failed("call", "WrongGradients", str(run.verdict.error))
                    tests[f"{name}[{world}] gradients"] = failed
                elif run.launch.gradients.steps and not run.launch.gradients.findings:
                    tests[f"{name}[{world}] gradients"] = Outcome("passed")
                farewells += [each.farewell for each in run.job.ranks if each.farewell]
            imported, strays = log.check(each["imported"] for each in farewells)
        problem = "; ".join(strays)
        if all(test.status == "skipped" for test in tests.values()):
            problem = problem or next(iter(tests.values())).message
        return Observation(tests, problem or None, imported.get(package))


def _of_script(run: ScriptRun, checks_itself: bool) -> Outcome:
    verdict, failure = run.verdict.apart_from_gradients, run.verdict.failure
    if verdict.status == Status.SOUND:
        has_saves = run.launch.saved or checks_itself
        return Outcome("passed", type="" if has_saves else ONLY_LOADED)
    # The good end is the proof that such a crash comes from the package.
    if verdict.status == Status.FAULT or (failure and failure.excuse in (BEFORE_ZERO, CPU_BUG)):
        if failure:
            return _failed("call", failure.type, failure.message)
        is_load = any(has_error(each.findings) for each in run.launch.loaded)
        return _failed("load" if is_load else "call", "WeightsError", str(verdict.error))
    if failure:
        return Outcome("skipped", message=f"{verdict.summary}: {first_line(failure.text)}")
    if not (run.launch.saved or checks_itself):
        return Outcome("passed", type=NOTHING_SAVED)
    return Outcome("skipped", message=verdict.summary)
