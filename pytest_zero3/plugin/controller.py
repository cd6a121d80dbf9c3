"""Runs each ``zero_world`` test in a world, and reports it as if it had run here."""

from __future__ import annotations

import builtins
import contextlib
import math
import re
import sys
import warnings
from collections.abc import Generator
from typing import Any

import pytest
from packaging.requirements import Requirement

from pytest_zero3.errors import Zero3Error
from pytest_zero3.plugin import _compat, attached, examples, expectations, selection
from pytest_zero3.plugin.merge import Merger, fault_reports
from pytest_zero3.plugin.selection import Shape
from pytest_zero3.settings import Settings
from pytest_zero3.world import nodes
from pytest_zero3.world.job import GRACE, Rules
from pytest_zero3.world.launcher import MAX_IDLE_HOSTS, Launcher
from pytest_zero3.world.messages import Error, Session, Test
from pytest_zero3.world.rank_output import RankOutput
from pytest_zero3.world.records import Fault, JobResult
from pytest_zero3.world.worker.facts import describe_error

_ENTRY = "pytest_zero3.plugin.collector"
_OUTER_TIMEOUT = pytest.StashKey[float]()
_WORLDS = pytest.StashKey[attached.Worlds]()


class Controller:
    """The plugin of each pytest process that runs tests: the user's own, or an xdist worker."""

    NAME = "zero3-controller"

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._path = list(sys.path)
        self._imported: set[str] = set()
        #: Under ``--pdb`` or ``--trace`` there are no deadlines.
        self.is_debugged = any(config.getoption(name, False) for name in ("usepdb", "trace"))
        self.launcher = Launcher(settings, lambda: _compat.base_temporary_folder(config))
        if settings.nnodes > 1 and config.getoption("dist", "no") != "no":
            raise Zero3Error("--zero-nnodes runs one world at a time; leave out xdist's -n")
        if settings.device == "cuda" or settings.nnodes > 1:
            for size in settings.world_size:
                self.launcher.device(size)
        if settings.nnodes > 1 or settings.node_rank:
            nodes.meeting_place(settings)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        try:
            if self._settings.node_rank:
                served = nodes.follow(self._settings)
                pytest.exit(f"this node joined {served} torchrun(s); node 0 has the results", 0)
            self.launcher.meet_nodes()
        except Zero3Error as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        size = {item: shape.size for item in items if (shape := selection.shape_of(item))}
        sizes = set(size.values())
        if sizes and sum(sizes) - min(sizes) > MAX_IDLE_HOSTS:
            # Not all sizes can stay warm, and taking turns would start each again and again.
            items.sort(key=lambda item: size.get(item, 0))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """Leave pytest-timeout's clock to the ranks, where it does not count start-up."""
        if not selection.runs_on_ranks(item):
            return None
        # Its signal cannot interrupt a collective, so the deadline follows close behind.
        item.stash[_OUTER_TIMEOUT] = settings.timeout + GRACE
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        shape = selection.shape_of(item)
        if not shape or not selection.runs_on_ranks(item) or _stays_here(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if examples.is_property(item):
            reports = examples.search(item, lambda example: self._run(item, shape, example))
        else:
            reports = self._run(item, shape, None)
        if (failure := _tear_down(item, nextitem)) and reports[-1].passed:
            reports[-1] = failure
        for report in reports:
            _annotate(item, report)
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo:
            attached.attach(report, error=describe_error(call.excinfo.value))
        _annotate(item, report)
        return report

    def pytest_unconfigure(self) -> None:
        self.launcher.close()

    def timeout(self, item: pytest.Item) -> float:
        unmarked = item.stash.get(_OUTER_TIMEOUT, self._settings.timeout)
        return selection.marked_timeout(item) or unmarked

    def output(self, size: int, always_keep: bool = False) -> RankOutput:
        """Treat the ranks' output as pytest's capture option asks. A script's is always kept."""
        capture = self._config.getoption("capture")
        return RankOutput(
            streamed=range(size) if capture in ("no", "tee-sys") else (),
            keeps_streamed=always_keep or capture != "no",
            free_input=self._free_input,
        )

    def _free_input(self) -> None:
        if capture := self._config.pluginmanager.getplugin("capturemanager"):
            capture.suspend_global_capture(in_=True)

    def note(
        self, item: pytest.Item, shape: Shape, result: JobResult, other_stack: bool = False
    ) -> None:
        """Keep what a world showed, for the test's teardown report.

        The report describes the installed versions, so it leaves out another stack's imports.
        """
        worlds = item.stash.setdefault(_WORLDS, _no_worlds(shape))
        worlds["count"] += all(record.began for record in result.ranks)
        worlds["device"], worlds["mode"] = result.device, result.mode
        worlds["cold_reason"] = result.cold_reason
        for record in () if other_stack else result.ranks:
            if farewell := record.farewell:
                worlds["shims"].update(farewell["shims"])
                for name in farewell["imported"].keys() - self._imported:
                    self._imported.add(name)
                    worlds["imported"][name] = farewell["imported"][name]

    def _run(self, item: pytest.Item, shape: Shape, example: str | None) -> list[pytest.TestReport]:
        try:
            bugs = expectations.known_bugs(item, shape, self.launcher.device(shape.size))
            rules = Rules(
                math.inf if self.is_debugged else self.timeout(item),
                expects_failures=bool(bugs or example),
            )
            session, test = self._session(shape.size), self._test(item, example)
            output = self.output(shape.size)
            result = self.launcher.run_test(_ENTRY, session, test, shape.size, rules, output)
        except Zero3Error as error:
            return fault_reports(item, Fault("Zero3Error", str(error)))
        except OSError as error:
            advice = "if the temporary folder is full, free some space or set TMPDIR"
            return fault_reports(item, Fault("Zero3Error", f"no world started: {error}; {advice}"))
        if result.quit:
            pytest.exit(result.quit["text"], result.quit["status"])
        self.note(item, shape, result)
        _pass_on_warnings(item, result)

        def is_expected(error: Error) -> bool:
            is_known = any(bug.explains(error["type"], error["message"]) for bug in bugs)
            return is_known or examples.is_discard(error)

        return Merger(item, result, is_expected).reports()

    def _session(self, size: int) -> Session:
        invocation = self._config.invocation_params
        return {
            "args": [str(argument) for argument in invocation.args],
            "plugins": [plugin for plugin in invocation.plugins or () if isinstance(plugin, str)],
            "cwd": str(invocation.dir),
            "path": self._path,
            "pdb_rank": min(self._settings.pdb_rank, size - 1),
        }

    def _test(self, item: pytest.Item, example: str | None) -> Test:
        folder = self.launcher.new_folder(re.sub(r"\W", "_", item.name)[:30])
        (folder / "world").mkdir()
        needed = ["torch", "deepspeed", *selection.requirements(item)]
        return {
            "nodeid": item.stash.get(selection.COLLECTED_AS, item.nodeid),
            "libraries": [Requirement(each).name for each in needed],
            "folder": str(folder),
            "without_shims": [
                name for mark in item.iter_markers("zero_without_shim") for name in mark.args
            ],
            "example": example,
        }


def _no_worlds(shape: Shape) -> attached.Worlds:
    return {
        "stage": shape.stage,
        "world_size": shape.size,
        "count": 0,
        "device": "",
        "mode": "",
        "cold_reason": None,
        "shims": {},
        "imported": {},
    }


def _annotate(item: pytest.Item, report: pytest.TestReport) -> None:
    """Apply the test's known bugs if it got a world, and attach what its worlds showed."""
    if not (shape := selection.shape_of(item)):
        return
    if worlds := item.stash.get(_WORLDS, None):
        expectations.apply(report, expectations.known_bugs(item, shape, worlds["device"]))
    if report.when == "teardown":
        attached.attach(report, worlds=worlds or _no_worlds(shape))
        if worlds:
            del item.stash[_WORLDS]


def _stays_here(item: pytest.Item) -> bool:
    """Whether pytest's own protocol will skip the test, or only plan it, so it needs no world."""
    try:
        return item.config.getoption("setupplan", False) or _compat.is_marked_skip(item)
    except (Exception, pytest.fail.Exception):  # a bad condition, which that protocol reports
        return True


def _tear_down(item: pytest.Item, nextitem: pytest.Item | None) -> pytest.TestReport | None:
    """Finish the fixtures that earlier tests left here and the next one does not share."""
    capture = item.config.pluginmanager.getplugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        call = pytest.CallInfo.from_call(
            lambda: _compat.tear_down_towards(item.session, nextitem),
            "teardown",
            reraise=(pytest.exit.Exception, KeyboardInterrupt),
        )
    return pytest.TestReport.from_item_and_call(item, call) if call.excinfo else None


def _pass_on_warnings(item: pytest.Item, result: JobResult) -> None:
    seen = {
        (each["message"], each["filename"], each["lineno"]): each["classes"]
        for record in result.ranks
        for each in record.warnings
    }
    for (text, filename, lineno), classes in seen.items():
        # The warning's own class may live in a library that is too slow to import here.
        found = (getattr(sys.modules.get(module, builtins), name, None) for module, name in classes)
        category = next(each for each in found if each and issubclass(each, Warning))
        if category.__name__ != classes[0][1]:
            text = f"{classes[0][1]}: {text}"
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": warnings.WarningMessage(text, category, filename, lineno),
                "when": "runtest",
                "nodeid": item.nodeid,
                "location": None,
            }
        )
