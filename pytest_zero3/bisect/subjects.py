"""What a probe runs: tests under pytest, or a script in a world."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from pytest_zero3 import __version__
from pytest_zero3.bisect.verdict import NOTHING_SAVED, Observation, Outcome
from pytest_zero3.output.console import Console
from pytest_zero3.output.status import Status
from pytest_zero3.output.text import first_line, plain
from pytest_zero3.script.run import Script, ScriptRun, own_launcher, run_script
from pytest_zero3.settings import Settings
from pytest_zero3.stacks import arguments, layout
from pytest_zero3.stacks.cache import digest
from pytest_zero3.stacks.environment import Environment
from pytest_zero3.stacks.imports import ImportLog
from pytest_zero3.stacks.runner import run_pytest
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

    script: Script
    settings: Settings
    echo: bool = False

    def fingerprint(self) -> str:
        script, options = self.script, self.script.options
        files = _contents([Path(str(script.argv[0])), *options.config.sources])
        return digest(__version__, script.argv, options, self.settings, files)

    def observe(self, environment: Environment, package: str, console: Console) -> Observation:
        name, settings = Path(str(self.script.argv[0])).name, self.settings
        tests: dict[str, Outcome] = {}
        farewells = []
        with own_launcher(settings, keeps_tmp=False) as launcher:
            log = ImportLog(environment, launcher.new_folder("imports"))
            script = replace(self.script, environment=environment, env=log.variables)
            for size in settings.world_size:
                for stage in settings.stage:
                    console.tests(f"{len(tests)}/{len(settings.world_size) * len(settings.stage)}")
                    output = RankOutput(streamed=range(size if self.echo else 0))
                    run = run_script(launcher, script, stage, size, settings.timeout, output)
                    tests[f"{name}[{world_id(stage, size)}]"] = _of_script(run)
                    farewells += [each.farewell for each in run.job.ranks if each.farewell]
            imported, strays = log.check(each["imported"] for each in farewells)
        problem = "; ".join(strays)
        if all(test.status == "skipped" for test in tests.values()):
            problem = problem or next(iter(tests.values())).message
        return Observation(tests, problem or None, imported.get(package))


def _of_script(run: ScriptRun) -> Outcome:
    verdict, failure = run.verdict, run.verdict.failure
    if verdict.status == Status.SOUND:
        return Outcome("passed")
    if verdict.status == Status.FAULT:
        if failure:
            return _failed("call", failure.type, failure.message)
        return _failed("call", type(verdict.error).__name__, str(verdict.error))
    if failure:
        return Outcome("skipped", message=f"{verdict.summary}: {first_line(failure.text)}")
    if not run.launch.saved:
        return Outcome("passed", type=NOTHING_SAVED)
    return Outcome("skipped", message=verdict.summary)
