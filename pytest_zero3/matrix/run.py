"""Run the same tests on one stack after another."""

from __future__ import annotations

import datetime
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_zero3.matrix.results import FAILED, StackResult
from pytest_zero3.output.console import Console
from pytest_zero3.output.text import command_line, plain
from pytest_zero3.stacks.environment import Builder
from pytest_zero3.stacks.runner import run_pytest
from pytest_zero3.stacks.spec import BuildError, Override, Stack

_LOG_LIMIT = 20_000


def command(stack: Stack, overrides: Sequence[str], args: Sequence[str]) -> str:
    """The command line that runs `args` on this one stack."""
    words = ["zero3", "matrix", *filter(None, [stack.file_argument]), "--stack", stack.name]
    for override in overrides:
        words += ["--with", override]
    return command_line([*words, "--", *args] if args else words)


def pending(stack: Stack, overrides: Sequence[Override], args: Sequence[str]) -> StackResult:
    """The result to save for a stack that has not run yet, in case the run is interrupted."""
    texts = [plain(override.text) for override in overrides]
    return StackResult(
        name=stack.name,
        status="no-verdict",
        command=command(stack, texts, args),
        overrides=texts,
        description=stack.description,
        date=stack.date.isoformat() if stack.date else None,
        problem="the run ended before this stack did",
    )


def run_stack(
    builder: Builder,
    stack: Stack,
    overrides: Sequence[Override],
    args: Sequence[str],
    console: Console,
    echo: bool = False,
) -> StackResult:
    """Build a stack and run the tests in it. Errors go into the result, so other stacks still run.

    ``args`` are for pytest. With ``echo``, its output is shown.
    """
    result = pending(stack, overrides, args)
    try:
        environment = builder.build(stack, overrides)
    except BuildError as error:
        log = plain(error.log[-_LOG_LIMIT:]) or None
        return replace(result, status="not-built", problem=plain(str(error)), log=log)
    run = run_pytest(environment, args, progress=console.tests, echo=echo)
    report = run.report or {}
    problem = run.problem()
    # Outcomes on another copy of a library say nothing about this stack.
    tests = [] if run.strays else run.tests
    failed = any(test["outcome"] in FAILED for test in tests)
    return replace(
        result,
        status="failed" if failed else "no-verdict" if problem else "passed",
        problem=problem,
        log=plain(run.output[-_LOG_LIMIT:]) if problem else None,
        installed=environment.versions,
        imported=run.imported,
        notes=environment.notes(),
        python=report.get("python"),
        devices=report.get("devices", []),
        finished=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        seconds=round(run.seconds, 1),
        known_bugs=report.get("known_bugs", []),
        tests=[
            {**test, "command": command(stack, result.overrides, narrow(args, test))}
            for test in tests
        ],
    )


def narrow(args: Sequence[str], test: Mapping[str, Any]) -> list[str]:
    """Change `args` to select this test alone, and to show its failure even if that is expected."""
    *kept, option, name = selecting(args, [test])
    expected = test["outcome"] in ("known-bug", "xfailed") and "--runxfail" not in args
    return [*kept, *(["--runxfail"] if expected else []), option, name]


def selecting(args: Sequence[str], tests: Sequence[Mapping[str, Any]]) -> list[str]:
    """Change `args` to select these tests."""
    # The last -k wins however an earlier one is spelt, so this only tidies.
    kept = [arg for before, arg in itertools.pairwise(["", *args]) if "-k" not in (before, arg)]
    return [*kept, "-k", " or ".join(dict.fromkeys(map(_keyword, tests)))]


def _keyword(test: Mapping[str, Any]) -> str:
    path, bracket, parameters = test["nodeid"].partition("[")
    name: str = path.rpartition("::")[2]
    # -k can spell only these characters.
    return name + (bracket + parameters if re.fullmatch(r"[\w:+\-.\[\]\\/]*", parameters) else "")
