"""Runs each ``zero_world`` test in a world, and reports it as if it had run here."""

from __future__ import annotations

import builtins
import contextlib
import re
import sys
import warnings
from collections.abc import Generator
from typing import Any

import pytest
from _pytest.skipping import evaluate_skip_marks
from packaging.requirements import Requirement

from pytest_zero3 import known_bugs
from pytest_zero3.errors import Zero3Error
from pytest_zero3.session import selection
from pytest_zero3.session.selection import Shape
from pytest_zero3.settings import Settings
from pytest_zero3.world import examples, nodes
from pytest_zero3.world.facts import describe_error
from pytest_zero3.world.job import GRACE, Rules
from pytest_zero3.world.merge import Merger, fault_reports
from pytest_zero3.world.pool import MAX_IDLE_HOSTS, Pool
from pytest_zero3.world.rank import FOLDER_VARIABLE
from pytest_zero3.world.records import Fault, JobResult
from pytest_zero3.world.wire import Message

_OUTER_TIMEOUT = pytest.StashKey[float]()


class Controller:
    """One per pytest process that runs tests: the user's own, or an xdist worker.

    What its worlds showed rides on each test's teardown report as ``report.zero3``, which is how
    it reaches the summary under xdist too.
    """

    NAME = "zero3-controller"

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self.pool = Pool(config, settings)
        self._news: Message = {}
        self._imported: set[str] = set()
        if settings.nnodes > 1 and config.getoption("dist", "no") != "no":
            raise Zero3Error("--zero-nnodes runs one world at a time; leave out xdist's -n")
        if settings.device == "cuda" or settings.nnodes > 1:
            for size in settings.world_size:
                self.pool.device(size)
        if settings.nnodes > 1 or settings.node_rank:
            nodes.meeting_place(settings)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        try:
            if self._settings.node_rank:
                served = nodes.follow(self._settings)
                pytest.exit(f"this node joined {served} torchrun(s); node 0 has the results", 0)
            if self._settings.nnodes > 1:
                self.pool.followers = nodes.Followers(self._settings)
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
            # Not all can stay warm, and taking turns would start each again and again.
            items.sort(key=lambda item: size.get(item, 0))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """pytest-timeout's clock runs in the ranks, where it does not count start-up."""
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
            self._annotate(item, report)
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo:
            report.zero3_error = describe_error(call.excinfo.value)  # type: ignore[attr-defined]
        self._annotate(item, report)
        return report

    def pytest_unconfigure(self) -> None:
        self.pool.close()

    def timeout(self, item: pytest.Item) -> float:
        unmarked = item.stash.get(_OUTER_TIMEOUT, self._settings.timeout)
        return selection.marked_timeout(item) or unmarked

    def note(self, result: JobResult, own_versions: bool = True) -> None:
        """Keep what a world showed, for the current test's teardown report.

        The report is about the versions installed, so of another stack's world it has no imports.
        """
        news = self._news
        news["worlds"] = news.get("worlds", 0) + all(record.began for record in result.ranks)
        news.update(device=result.device, launch=result.launch, cold_reason=result.cold_reason)
        for farewell in (each.farewell for each in result.ranks if each.farewell and own_versions):
            news.setdefault("shims", {}).update(farewell["shims"])
            for name in farewell["imported"].keys() - self._imported:
                self._imported.add(name)
                news.setdefault("imported", {})[name] = farewell["imported"][name]

    def _run(self, item: pytest.Item, shape: Shape, example: str | None) -> list[pytest.TestReport]:
        try:
            bugs = self._known_bugs(item, shape, self.pool.device(shape.size))
            rules = Rules(self.timeout(item), expects_failures=bool(bugs or example))
            result = self.pool.run_test(shape.size, rules, self._job(item, example))
        except Zero3Error as error:
            return fault_reports(item, Fault("Zero3Error", str(error)))
        except OSError as error:
            advice = "if the temporary folder is full, free some space or set TMPDIR"
            return fault_reports(item, Fault("Zero3Error", f"no world started: {error}; {advice}"))
        if result.quit:
            pytest.exit(result.quit["text"], result.quit["status"])
        self.note(result)
        _pass_on_warnings(item, result)

        def is_expected(error: Message) -> bool:
            return examples.is_discard(error) or any(bug.explains(error) for bug in bugs)

        return Merger(item, result, is_expected).reports()

    def _job(self, item: pytest.Item, example: str | None) -> Message:
        folder = self.pool.new_folder(re.sub(r"\W", "_", item.name)[:30])
        (folder / "world").mkdir()
        needed = ["torch", "deepspeed", *selection.requirements(item)]
        return {
            "nodeid": item.stash.get(selection.COLLECTED_AS, item.nodeid),
            "libraries": [Requirement(each).name for each in needed],
            "folder": str(folder),
            "env": {FOLDER_VARIABLE: str(folder / "world")},
            "without_shims": [
                name for mark in item.iter_markers("zero_without_shim") for name in mark.args
            ],
            "example": example,
        }

    def _known_bugs(
        self, item: pytest.Item, shape: Shape, device: str
    ) -> list[known_bugs.KnownBug]:
        if self._config.option.runxfail:
            return []
        where = known_bugs.Where(item.name, shape.stage, shape.size, device)
        bugs = (bug for mark in item.iter_markers("zero_known_bug") for bug in mark.args)
        return [bug for bug in bugs if bug.applies(where)]

    def _annotate(self, item: pytest.Item, report: pytest.TestReport) -> None:
        if not (shape := selection.shape_of(item)):
            return
        if self._news:
            known_bugs.judge(report, self._known_bugs(item, shape, self._news["device"]))
        if report.when == "teardown":
            facts = {"stage": shape.stage, "world_size": shape.size, **self._news}
            report.zero3, self._news = facts, {}  # type: ignore[attr-defined]


def _stays_here(item: pytest.Item) -> bool:
    """Whether pytest's own protocol will skip the test, or only plan it, so it needs no world."""
    try:
        return item.config.getoption("setupplan", False) or evaluate_skip_marks(item) is not None
    except (Exception, pytest.fail.Exception):  # a bad condition, which that protocol reports
        return True


def _tear_down(item: pytest.Item, nextitem: pytest.Item | None) -> pytest.TestReport | None:
    """Finish the fixtures that earlier tests left here and the next one does not share."""
    capture = item.config.pluginmanager.getplugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        call = pytest.CallInfo.from_call(
            lambda: item.session._setupstate.teardown_exact(nextitem),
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
