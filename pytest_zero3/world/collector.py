"""A pytest session that collects the controller's tests and runs only those it is sent.

Run as a module, this is the child of a cold host.
"""

from __future__ import annotations

import gc
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import pytest

from pytest_zero3.frameworks import engines, shims
from pytest_zero3.weights import buffers
from pytest_zero3.world import forking, parameters, preload, rank
from pytest_zero3.world.relay import Relay, adopt, next_job
from pytest_zero3.world.wire import Channel, Message

PLUGIN_NAME = "zero3-collector"

#: Options that are the controller's business. With them a host would start workers of its own,
#: or wipe or overwrite the controller's files.
_NEUTRAL_OPTIONS: dict[str, object] = {
    "basetemp": None,
    "cacheclear": False,
    "debug": None,
    "dist": "no",
    "distload": False,
    "htmlpath": None,
    "log_file": os.devnull,
    "looponfail": False,
    "maxfail": 0,
    "numprocesses": None,
    "pastebin": None,
    "report_log": None,
    "tx": [],
    "xmlpath": None,
}


class Collector:
    """Collects, hands over to ``serve``, and leaves without ending the session.

    Plugins write their reports and caches as a session ends, and that is the controller's to do.
    """

    def __init__(self, setup: Message, serve: Callable[[Collector], None]) -> None:
        self.__name__ = PLUGIN_NAME
        self.setup = setup
        self.items: dict[str, pytest.Item] = {}
        self.errors: list[str] = []
        self._serve = serve
        #: The tests of each function, and for those that have been asked for, their fingerprints.
        self._siblings: dict[str, list[pytest.Item]] = defaultdict(list)
        self._fingerprints: dict[str, tuple[str, str]] = {}
        #: For each thread that an import started, the test module that was being imported.
        self._started_by: dict[int, str] = {}

    def run(self) -> NoReturn:
        os.chdir(self.setup["cwd"])
        sys.path[:] = self.setup["path"]
        shims.install(self.setup["device"])
        engines.record(buffers.note_start)
        parameters.seed_imports()
        gc.disable()  # until preload, for the same reason as there
        status = pytest.main(self.setup["args"], plugins=[*self.setup["plugins"], self])
        sys.exit(f"pytest-zero3: pytest ended with status {int(status)} before any test could run")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, None, None]:
        # The host captures for its children, as it outlives one that crashes.
        early_config.known_args_namespace.capture = "no"
        # pytest-cov would erase what other ranks have measured.
        early_config.known_args_namespace.cov_append = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        vars(config.option).update(_NEUTRAL_OPTIONS, capture="no")
        if int(os.environ["RANK"]) != self.setup["pdb_rank"]:
            vars(config.option).update(usepdb=False, trace=False)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        if self.setup["cold_modules"]:  # pytest would refuse to go on without a test named in one
            session.config.args = [arg.partition("::")[0] for arg in session.config.args]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module) or self.setup["launch"] != "warm":
            return (yield)
        if collector.nodeid in self.setup["cold_modules"]:
            collector.collect = list  # type: ignore[method-assign]
        before = forking.threads()
        report = yield
        self._started_by |= dict.fromkeys(forking.threads().keys() - before, collector.nodeid)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.items[item.nodeid] = item
        if hasattr(item, "callspec"):
            self._siblings[_function_of(item)].append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> NoReturn:
        self._serve(self)
        os._exit(0)

    def prepare(self, host: Channel, job: Message) -> pytest.Item | None:
        """The job's test, with its libraries imported. Tells the controller if there is none."""
        if (item := self.items.get(job["nodeid"])) is None:
            causes = self.errors or [
                "Test ids must be the same in every process: give random or unordered parameters "
                "fixed ids."
            ]
            text = f"rank {os.environ['RANK']} did not collect {job['nodeid']}"
            host.send("refused", text="\n\n".join([text, *causes]))
            return None
        preload.preload([*preload.modules_for(job["libraries"]), *job["learned"]])
        if item.nodeid not in self._fingerprints:
            self._fingerprints |= parameters.fingerprints(self._siblings[_function_of(item)])
        job["parameters"] = self._fingerprints[item.nodeid]
        return item

    def why_not_fork(self) -> Message | None:
        """The reason, and the same for each test module if those alone are to blame."""
        if problem := forking.cuda_problem(self.setup["device"]):
            return {"text": problem, "modules": {}}
        if self.setup["must_fork"] or not (threads := forking.threads()):
            return None
        if others := [words for number, words in threads.items() if number not in self._started_by]:
            return {"text": f"a conftest.py or a plugin started {others[0]}", "modules": {}}
        culprits = {self._started_by[number]: words for number, words in threads.items()}
        modules = {name: f"importing {name} started {words}" for name, words in culprits.items()}
        return {"text": next(iter(modules.values())), "modules": modules}


def _function_of(item: Any) -> str:
    return f"{item.parent.nodeid}::{getattr(item, 'originalname', item.name)}"


def serve_warm(controller: Channel, setup: Message) -> None:
    def serve(collector: Collector) -> None:
        while job := next_job(controller):
            if not (item := collector.prepare(controller, job)):
                continue
            if reason := collector.why_not_fork():
                controller.send("cannot_fork", **reason)
                continue
            relay = Relay(controller)
            if isinstance(child := relay.fork(), Channel):
                rank.run(child, setup, job, item)
            relay.serve(child)

    Collector(setup, serve).run()


def _run_cold() -> None:
    host, setup, job = adopt()

    def serve(collector: Collector) -> None:
        if item := collector.prepare(host, job):
            host.send("collected", receipt=True)
            host.receive()
            rank.run(host, setup, job, item)
        host.receive()

    Collector(setup, serve).run()


if __name__ == "__main__":
    _run_cold()
