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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from pytest_zero3.errors import Zero3Error
from pytest_zero3.stacks import arguments, layout
from pytest_zero3.stacks.environment import Environment

_GRACE_SECONDS = 10
#: As the pytest command does it. ``-m pytest`` would leave the current folder on sys.path.
_PYTEST = "import sys; sys.path[:] = filter(None, sys.path); import pytest; sys.exit(pytest.main())"


@dataclass(frozen=True)
class Run:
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
        """Why the outcomes of its tests are not the whole story, if they are not."""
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
    for option in parsed.zero_options & {"--zero-report", "--zero-bisect-exit"}:
        raise Zero3Error(f"{option} is for pytest run by hand; drop it (--json saves results)")
    if parsed.is_certain and not parsed.pyargs:
        for path in parsed.paths:
            if not os.path.exists(path.partition("::")[0]):
                raise Zero3Error(f"{path}: no such file or folder of tests; check the path")


def run_pytest(
    environment: Environment,
    args: Sequence[str],
    *,
    shipped: str | None = None,
    variables: Mapping[str, str] | None = None,
    progress: Callable[[str], None] = lambda count: None,
    echo: bool = False,
) -> Run:
    """Run the tests that `args` names, or else the suite, or `shipped` (a path in the package)."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="zero3-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        report_file, import_log, count = folder / "report", folder / "imports", folder / "count"
        for file in (import_log, count, folder / "pytest.ini"):
            file.touch()
        command = [str(environment.python), "-c", _PYTEST]
        if not (parsed := arguments.parse(args)).is_certain:  # The stack may have further plugins.
            parsed = arguments.parse(args, environment)
        if shipped or not parsed.paths:
            # By its link, and deaf to the settings and conftest.py of the current folder.
            top = layout.links(environment.root)
            command += [str(top / "pytest_zero3" / (shipped or "suite"))]
            command += ["-c", str(folder / "pytest.ini"), f"--rootdir={top}", f"--confcutdir={top}"]
            if environment.stack.select and not shipped:
                command += ["-m", environment.stack.select]
        command += ["-p", "pytest_zero3.stacks.progress", "-o", f"cache_dir={folder / 'cache'}"]
        command += [f"--zero-report={report_file}", *args]
        environ = {
            **os.environ,
            **environment.variables(),
            "HYPOTHESIS_STORAGE_DIRECTORY": str(folder / "hypothesis"),
            "ZERO3_IMPORT_LOG": str(import_log),
            "ZERO3_PROGRESS_FILE": str(count),
            **(variables or {}),
        }
        status, output = _watch(
            command, environ, folder / "output", echo, lambda: progress(count.read_text())
        )
        try:
            report = json.loads(report_file.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            report = None
        seen = [json.loads(line) for line in import_log.read_text(encoding="utf-8").splitlines()]
    imported, strays = _check_imports(
        environment, environment.modules(), [*seen, report["imported"] if report else {}]
    )
    return Run(status, report, output, imported, strays, time.monotonic() - start)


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


def _check_imports(
    environment: Environment, modules: Mapping[str, str], sightings: Sequence[Mapping[str, Any]]
) -> tuple[dict[str, str], list[str]]:
    imported, strays = {}, set()
    for module, name in modules.items():
        expected = environment.installed[name]
        for found in (each[module] for each in sightings if each.get(module, {}).get("path")):
            path = Path(found["path"]).resolve()
            homes = [(expected.site / entry).resolve() for entry in expected.top_level()]
            if any(path.is_relative_to(home) for home in homes):
                imported[name] = expected.version
            else:
                imported[name] = str(found["version"] or "unknown")
                strays.add(f"{module} was imported from {path}, not from the stack")
    return imported, sorted(strays)


def _gist(text: str) -> str:
    """The line of pytest's text that a person would look at first."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["no output"]
    errors = [line for line in lines if line.startswith(("E ", "ERROR:")) or ": error: " in line]
    return (errors or lines)[-1].removeprefix("E ").strip()[:300]
