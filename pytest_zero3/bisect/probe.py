"""Run the tests on one release or commit, with the rest of the environment held still."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from pytest_zero3 import __version__
from pytest_zero3.bisect.ends import Candidate
from pytest_zero3.bisect.repository import Commit, Repository
from pytest_zero3.bisect.verdict import Observation, Outcome
from pytest_zero3.stacks import arguments, layout, wheels
from pytest_zero3.stacks.cache import digest
from pytest_zero3.stacks.console import Console
from pytest_zero3.stacks.environment import Builder, Environment
from pytest_zero3.stacks.runner import run_pytest
from pytest_zero3.stacks.spec import BuildError, Override, Stack
from pytest_zero3.stacks.text import plain

_MESSAGE_LIMIT = 4000
#: How `zero_launch` words a script's exception, whose own type is what tells failures apart.
_SCRIPT_RAISED = re.compile(r".*?: ranks? [^:]*? raised ([\w.]+): ")


@dataclass(frozen=True)
class Tests:
    """What a probe runs: pytest with `args`, or a script in a world that `args` describes."""

    args: Sequence[str]
    script: Path | None = None
    script_args: Sequence[str] = ()
    #: Further arguments of `zero_launch`, and the files that they name.
    options: Mapping[str, Any] = field(default_factory=dict)
    inputs: Sequence[Path] = ()

    def fingerprint(self) -> str:
        """Changes when the tests are edited, so that a log of the old ones is not believed."""
        named = arguments.parse(self.args).files()
        sources = [
            file
            for path in (
                [self.script, *self.inputs] if self.script else named or [layout.PACKAGE / "suite"]
            )
            for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])
            if file.is_file()
        ]
        content = [hashlib.sha256(file.read_bytes()).hexdigest() for file in sources]
        return digest(__version__, self.args, self.script_args, self.options, content)


class Prober:
    """The stack is resolved once. Each candidate is then a layer over that same environment."""

    def __init__(
        self,
        package: str,
        tests: Tests,
        builder: Builder,
        stack: Stack,
        overrides: Sequence[Override],
        repository: Repository | None,
        console: Console,
        echo: bool = False,
    ) -> None:
        self._package, self._tests, self._builder = package, tests, builder
        self._repository, self._console, self._echo = repository, console, echo
        self._base = builder.base(stack)
        self._overrides = builder.freeze(self._base, overrides)
        #: The environment without any candidate.
        self.environment = builder.override(self._base, self._overrides)

    def run(self, candidate: Candidate) -> Observation:
        """Raises `BuildError` where the candidate cannot be installed."""
        start = time.monotonic()
        environment = self._install(candidate)
        script = self._tests.script
        words = [str(script.resolve()), *self._tests.script_args] if script else []
        run = run_pytest(
            environment,
            [*self._tests.args, "--runxfail"],
            shipped="bisect/script_probe.py" if script else None,
            variables={"ZERO3_SCRIPT": json.dumps({"argv": words, "options": self._tests.options})},
            progress=self._console.tests,
            echo=self._echo,
        )
        constant = self.environment.describe_forced()
        return Observation(
            tests={test["nodeid"]: _outcome(test) for test in run.tests},
            problem=run.problem(),
            imported=run.imported.get(self._package),
            forced=[change for change in environment.describe_forced() if change not in constant],
            seconds=round(time.monotonic() - start, 1),
        )

    def _install(self, candidate: Candidate) -> Environment:
        if isinstance(candidate, Commit):
            override = Override(
                f"{self._package}@{candidate.short}",
                self._wheel(candidate),
                candidate.commit_date.date(),
            )
        else:
            text = f"{self._package}=={candidate}"
            override = Override(text, Requirement(text))
        try:
            return self._builder.override(self._base, [*self._overrides, override])
        except BuildError as error:
            cause = str(error).removeprefix(f"--with {override.text}: ")
            raise type(error)(cause, error.log) from None

    def _wheel(self, commit: Commit) -> Path:
        repository = self._repository
        assert repository

        def fetch(folder: Path) -> Path:
            self._console.status("building")
            project = repository.check_out(commit.sha, folder) / repository.prefix
            if not any((project / name).is_file() for name in wheels.PROJECT_FILES):
                raise BuildError(f"it has no {repository.prefix / 'pyproject.toml'} or setup.py")
            return project

        wheel = wheels.build(digest(commit.sha, repository.prefix), fetch, self._builder.cache)
        if (name := parse_wheel_filename(wheel.name)[0]) != self._package:
            raise BuildError(f"it builds {name}, not {self._package}")
        return wheel


def _outcome(test: dict[str, Any]) -> Outcome:
    if test["outcome"] in ("passed", "fixed"):
        return Outcome("passed")
    if failure := test["failure"]:
        message = plain(failure["message"] or "")[:_MESSAGE_LIMIT]
        kind = failure["type"] or ""
        if kind == "Failed" and (raised := _SCRIPT_RAISED.match(message)):
            kind, message = raised[1], message[raised.end() :]
        return Outcome("failed", failure["phase"], kind, message)
    return Outcome("skipped", message=test["reason"] or "")
