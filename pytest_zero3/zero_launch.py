"""The ``zero_launch`` fixture's value, and what it returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_zero3.frameworks.config import build_config
from pytest_zero3.frameworks.engines import EngineFacts, mismatch
from pytest_zero3.session.controller import Controller
from pytest_zero3.session.selection import Shape
from pytest_zero3.world import explain
from pytest_zero3.world.processes import describe_exit
from pytest_zero3.world.records import JobResult, RankRecord, name_ranks

_SHOWN_LINES = 40


@dataclass(frozen=True)
class RankResult:
    rank: int
    #: The exit status, or -N for signal N. A rank that the controller had to end has -9.
    returncode: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class LaunchResult:
    """How a script ended. It is also a sequence of its ``ranks``."""

    ranks: tuple[RankResult, ...]
    #: The exit status of the rank that failed first, or 0.
    returncode: int
    #: Why the launch failed, or None.
    failure: str | None
    timed_out: bool

    @property
    def stdout(self) -> str:
        """Every rank's standard output, in order of rank."""
        return "".join(rank.stdout for rank in self.ranks)

    @property
    def stderr(self) -> str:
        return "".join(rank.stderr for rank in self.ranks)

    def __getitem__(self, rank: int) -> RankResult:
        return self.ranks[rank]

    def __iter__(self) -> Iterator[RankResult]:
        return iter(self.ranks)

    def __len__(self) -> int:
        return len(self.ranks)


class ZeroLaunch:
    """Runs scripts in fresh torchrun worlds of one test's stage and size."""

    def __init__(self, item: pytest.Item, shape: Shape) -> None:
        controller = item.config.pluginmanager.get_plugin(Controller.NAME)
        assert isinstance(controller, Controller)
        self._controller = controller
        self._item = item
        self._timeout = controller.timeout(item)
        self.stage = shape.stage
        self.size = shape.size

    def __repr__(self) -> str:
        return f"<ZeroLaunch stage={self.stage} size={self.size}>"

    def config(self, **overrides: Any) -> dict[str, Any]:
        """The DeepSpeed config that ``zero_world.config`` gives, to hand to a script."""
        return build_config(self.stage, overrides)

    def __call__(
        self,
        script: str | os.PathLike[str],
        *args: object,
        check: bool = True,
        env: Mapping[str, object] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        keep_stage: bool = False,
    ) -> LaunchResult:
        """Run ``script`` on every rank, and fail the test if one fails, unless ``check=False``.

        The script trains at this test's stage, whatever its own config says, unless
        ``keep_stage=True``. A relative path is looked for in ``cwd``, then beside the test.
        """
        __tracebackhide__ = True
        folder = Path(cwd or ".").absolute()
        places = [folder / script, self._item.path.parent / script]
        if not (path := next((place for place in places if place.is_file()), None)):
            tried = " or ".join(dict.fromkeys(map(str, places)))
            pytest.fail(f"zero_launch: there is no script at {tried}", pytrace=False)
        if not folder.is_dir():
            pytest.fail(f"zero_launch: cwd={folder} is not a folder", pytrace=False)
        job = {
            "argv": [str(path), *map(str, args)],
            "cwd": str(folder),
            "env": {name: str(value) for name, value in (env or {}).items()},
            "stage": None if keep_stage else self.stage,
        }
        result = self._controller.pool.run_script(self.size, timeout or self._timeout, job)
        self._controller.note(result)
        launch = _conclude(path.name, result)
        if launch.failure and check:
            pytest.fail(launch.failure, pytrace=False)
        if not (launch.failure or keep_stage):
            self._doubt_engines(path.name, result.ranks[0])
        return launch

    def _doubt_engines(self, name: str, record: RankRecord) -> None:
        engines = [EngineFacts(*each) for each in (record.farewell or {}).get("engines", [])]
        problems = [mismatch(engine, self.stage, self.size) for engine in engines]
        if problems and all(problems):
            warnings.warn(f"{name} may pass for nothing: {problems[0]}", stacklevel=3)


def _cause(record: RankRecord) -> str:
    if record.raised:
        return f"raised {record.raised['type']}: {record.raised['message']}"
    if record.stopped_by:
        return f"was stopped by {record.stopped_by}"
    if record.killed or record.status is None:
        return "ended by the controller"
    return describe_exit(record.status)


def _tail(record: RankRecord) -> str:
    lines = (record.text("stderr") or record.text("stdout")).splitlines()
    return "\n".join(["", *lines[-_SHOWN_LINES:]])


def _is_echo(record: RankRecord) -> bool:
    return bool(record.raised and record.raised["echo"])


def _conclude(name: str, result: JobResult) -> LaunchResult:
    ranks = tuple(
        RankResult(
            record.rank,
            -9 if record.status is None else record.status,
            record.text("stdout"),
            record.text("stderr"),
        )
        for record in result.ranks
    )
    failed = [record for record in result.ranks if ranks[record.rank].returncode]
    failed.sort(key=lambda record: (_is_echo(record), record.trouble_time or float("inf")))
    if not failed and not result.fault:
        return LaunchResult(ranks, 0, None, False)
    if result.fault:
        lines, shown = [f"{name}: {result.fault.text}"], failed
    else:
        shown = [record for record in failed if _cause(record) == _cause(failed[0])]
        lines = [f"{name}: {name_ranks(record.rank for record in shown)} {_cause(failed[0])}"]
        lines += explain.fold(
            (record for record in result.ranks if record not in shown),
            lambda record: "lost the connection, an echo" if _is_echo(record) else _cause(record),
        )
        if _is_echo(failed[0]):
            lines.append(explain.ONE_SIDED_ADVICE)
        shown = shown[:1]
    lines += [f"\noutput of {text}" for text in explain.fold(filter(_tail, shown), _tail)]
    timed_out = bool(result.fault and result.fault.type == "Timeout")
    status = ranks[failed[0].rank].returncode if failed else 1
    return LaunchResult(ranks, status, "\n".join(lines), timed_out)
