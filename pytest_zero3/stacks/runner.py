"""Run pytest in an environment, and read its report."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from pytest_zero3.errors import Zero3Error
from pytest_zero3.stacks import arguments, layout
from pytest_zero3.stacks.environment import Environment
from pytest_zero3.stacks.imports import ImportLog

_GRACE_SECONDS = 10
#: As the pytest command does it. ``-m pytest`` would leave the current folder on sys.path.
_PYTEST = "import sys; sys.path[:] = filter(None, sys.path); import pytest; sys.exit(pytest.main())"


@dataclass(frozen=True)
class PytestRun:
    status: int
    #: The plugin's JSON report, or None if pytest ended before it could write one.
    report: dict[str, Any] | None
    #: What pytest printed. It is shown to people, and never decides anything.
    output: str
    #: The named packages that were really imported, and their versions.
    imported: dict[str, str]
    #: A sentence for each that came from somewhere else than the stack.
    strays: list[str]
    seconds: float

    @property
    def tests(self) -> list[dict[str, Any]]:
        return list(self.report["tests"]) if self.report else []

    def problem(self) -> str | None:
        """Why the tests' outcomes give no verdict on the stack, or None if they do."""
        if self.strays:
            return "; ".join(self.strays)
        for error in self.report["collection_errors"] if self.report else ():
            return (
                f"{error['nodeid'] or 'the tests'} could not be collected: {_gist(error['text'])}"
            )
        if self.report and self.status == 5 and not self.tests:
            return "no test was selected; check the arguments after --"
        skipped = bool(self.tests) and all(test["outcome"] == "skipped" for test in self.tests)
        if skipped:
            return f"every test was skipped: {self.tests[0]['reason']}"
        if not self.report or self.status not in (0, 1):
            return f"pytest ended with status {self.status}: {_gist(self.output)}"
        if not self.tests:
            return "no test ran"
        if self.status and not any(test["outcome"] in ("failed", "error") for test in self.tests):
            return f"pytest failed although no test did: {_gist(self.output)}"
        return None


def check_arguments(args: Sequence[str]) -> None:
    """Refuse, before anything is built, what could only fail afterwards."""
    parsed = arguments.parse(args)
    for option in parsed.zero_options.keys() & {"--zero-report", "--zero-bisect-exit"}:
        raise Zero3Error(f"{option} is for pytest run by hand; drop it (--json saves results)")
    if parsed.is_certain and not parsed.pyargs:
        for path in parsed.paths:
            if not os.path.exists(path.partition("::")[0]):
                raise Zero3Error(f"{path}: no such file or folder of tests; check the path")


def run_pytest(
    environment: Environment,
    args: Sequence[str],
    *,
    progress: Callable[[str], None] = lambda count: None,
    echo: bool = False,
) -> PytestRun:
    """Run the tests that `args` names, or else the shipped suite.

    `progress` is told how many have run. With `echo`, pytest's output is shown instead.
    """
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="zero3-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        report_file, count = folder / "report", folder / "count"
        import_log = ImportLog(environment, folder)
        for file in (count, folder / "pytest.ini"):
            file.touch()
        command = [str(environment.python), "-c", _PYTEST]
        if not (parsed := arguments.parse(args)).is_certain:  # The stack may have further plugins.
            parsed = arguments.parse(args, environment)
        if not parsed.paths:
            # By its link, and ignoring the settings and conftest.py of the current folder.
            top = layout.links(environment.root)
            command += [str(top / "pytest_zero3" / "suite")]
            command += ["-c", str(folder / "pytest.ini"), f"--rootdir={top}", f"--confcutdir={top}"]
            if environment.stack.select:
                command += ["-m", environment.stack.select]
        command += ["-p", "pytest_zero3.plugin.progress", "-o", f"cache_dir={folder / 'cache'}"]
        command += [f"--zero-report={report_file}", *args]
        environ = {
            **os.environ,
            **environment.variables(),
            "HYPOTHESIS_STORAGE_DIRECTORY": str(folder / "hypothesis"),
            **import_log.variables,
            "ZERO3_PROGRESS_FILE": str(count),
        }
        status, output = _watch(
            command, environ, folder / "output", echo, lambda: progress(count.read_text())
        )
        try:
            report = json.loads(report_file.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            report = None
        imported, strays = import_log.check([report["imported"]] if report else [])
    return PytestRun(status, report, output, imported, strays, time.monotonic() - start)


def _watch(
    command: list[str], environ: dict[str, str], log: Path, echo: bool, tick: Callable[[], None]
) -> tuple[int, str]:
    with log.open("wb") as sink, log.open(encoding="utf-8", errors="replace") as source:
        process = subprocess.Popen(
            command, env=environ, stdin=subprocess.DEVNULL, stdout=sink, stderr=subprocess.STDOUT
        )
        try:
            while process.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
                if echo:
                    print(source.read(), end="", file=sys.stderr, flush=True)
                else:
                    tick()
        finally:
            _stop(process)
        source.seek(0)
        return process.returncode, source.read()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """After an interrupt: let pytest end its worlds, then kill whatever it left."""
    if process.poll() is not None:
        return
    family = psutil.Process(process.pid).children(recursive=True)
    try:
        # Ctrl-C has reached it already, and a second signal would cut its clean-up short.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        process.kill()
        process.wait()
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()


def _gist(text: str) -> str:
    """The line of pytest's text that a person would look at first."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["no output"]
    errors = [line for line in lines if line.startswith(("E ", "ERROR:")) or ": error: " in line]
    return (errors or lines)[-1].removeprefix("E ").strip()[:300]
