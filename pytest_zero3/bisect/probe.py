"""Run the tests on one release or commit, with the rest of the environment held still."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from pytest_zero3.bisect.ends import Candidate
from pytest_zero3.bisect.repository import Commit, Repository
from pytest_zero3.bisect.subjects import Subject
from pytest_zero3.bisect.verdict import Observation
from pytest_zero3.output.console import Console
from pytest_zero3.stacks.environment import Builder, Environment
from pytest_zero3.stacks.spec import BuildError, Override, Stack


class Prober:
    """Installs and runs candidates. The stack is resolved once, and each is a layer over it."""

    def __init__(
        self,
        package: str,
        subject: Subject,
        builder: Builder,
        stack: Stack,
        overrides: Sequence[Override],
        repository: Repository | None,
        console: Console,
    ) -> None:
        self._package, self._subject, self._builder = package, subject, builder
        self._repository, self._console = repository, console
        self._base = builder.base(stack)
        self._overrides = builder.freeze(self._base, overrides)
        #: The environment without any candidate.
        self.environment = builder.override(self._base, self._overrides)

    def run(self, candidate: Candidate) -> Observation:
        """Install the candidate and run the subject. Raises `BuildError` if it will not install."""
        start = time.monotonic()
        environment = self._install(candidate)
        seen = self._subject.observe(environment, self._package, self._console)
        constant = self.environment.describe_forced()
        return replace(
            seen,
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
        assert self._repository
        wheel = self._repository.wheel(commit, self._builder.cache, self._console)
        if (name := parse_wheel_filename(wheel.name)[0]) != self._package:
            raise BuildError(f"it builds {name}, not {self._package}")
        return wheel
