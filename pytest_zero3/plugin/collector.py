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

from pytest_zero3.frameworks import engines
from pytest_zero3.patching import shims
from pytest_zero3.plugin import _compat, parameters, rank
from pytest_zero3.plugin.parameters import unique_id
from pytest_zero3.weights import buffers
from pytest_zero3.world.messages import CannotFork, Setup, TestOrder
from pytest_zero3.world.wire import Channel
from pytest_zero3.world.worker import forking, preload
from pytest_zero3.world.worker.relay import Relay, adopt, next_order

PLUGIN_NAME = "zero3-collector"


class Collector:
    """The plugin of a host. It collects, calls ``serve``, and exits without ending the session.

    Plugins write their reports and caches as a session ends, and that is the controller's to do.
    """

    def __init__(self, setup: Setup, serve: Callable[[Collector], None]) -> None:
        self.__name__ = PLUGIN_NAME
        assert setup["session"]
        self.setup, self._session = setup, setup["session"]
        self.items: dict[str, pytest.Item] = {}
        self.errors: list[str] = []
        self._serve = serve
        #: The tests of each function, and for those that have been asked for, their fingerprints.
        self._siblings: dict[str, list[pytest.Item]] = defaultdict(list)
        self.fingerprints: dict[str, list[str]] = {}
        #: For each thread that an import started, the test module that was being imported.
        self._started_by: dict[int, str] = {}

    def run(self) -> NoReturn:
        os.chdir(self._session["cwd"])
        sys.path[:] = self._session["path"]
        shims.install(self.setup["device"])
        engines.on_built(lambda engine: buffers.note_start(engine.module))
        parameters.seed_imports()
        gc.disable()  # until preload, for the same reason as there
        status = pytest.main(self._session["args"], plugins=[*self._session["plugins"], self])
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
        vars(config.option).update(_compat.CONTROLLER_OPTIONS, capture="no")
        if int(os.environ["RANK"]) != self._session["pdb_rank"]:
            vars(config.option).update(usepdb=False, trace=False)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        if self.setup["cold_modules"]:  # pytest would refuse to go on without a test named in one
            session.config.args = [arg.partition("::")[0] for arg in session.config.args]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module) or not self.setup["warm"]:
            return (yield)
        if unique_id(collector) in self.setup["cold_modules"]:
            collector.collect = list  # type: ignore[method-assign]
        before = forking.threads()
        report = yield
        self._started_by |= dict.fromkeys(forking.threads().keys() - before, unique_id(collector))
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.items[unique_id(item)] = item
        if hasattr(item, "callspec"):
            self._siblings[_function_of(item)].append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> NoReturn:
        self._serve(self)
        os._exit(0)

    def prepare(self, channel: Channel, order: TestOrder) -> pytest.Item | None:
        """Find the ordered test and import its libraries, or report that it is absent."""
        nodeid = order["test"]["nodeid"]
        if (item := self.items.get(nodeid)) is None:
            causes = self.errors or [
                "Test ids must be the same in every process: give random or unordered parameters "
                "fixed ids."
            ]
            text = f"rank {os.environ['RANK']} did not collect {nodeid}"
            channel.send({"kind": "not_collected", "text": "\n\n".join([text, *causes])})
            return None
        modules = preload.modules_for(order["test"]["libraries"])
        modules += preload.worth_keeping(order["learned"])
        preload.preload(
            modules, keep_cuda_off=self.setup["warm"] and self.setup["device"] == "cuda"
        )
        if nodeid not in self.fingerprints:
            self.fingerprints |= parameters.fingerprints(self._siblings[_function_of(item)])
        return item

    def why_not_fork(self) -> CannotFork | None:
        if problem := forking.cuda_problem(self.setup["device"]):
            return {"kind": "cannot_fork", "text": problem, "modules": {}}
        if self.setup["must_fork"] or not (threads := forking.threads()):
            return None
        if others := [words for number, words in threads.items() if number not in self._started_by]:
            text = f"a conftest.py or a plugin started {others[0]}"
            return {"kind": "cannot_fork", "text": text, "modules": {}}
        culprits = {self._started_by[number]: words for number, words in threads.items()}
        modules = {name: f"importing {name} started {words}" for name, words in culprits.items()}
        return {"kind": "cannot_fork", "text": next(iter(modules.values())), "modules": modules}


def _function_of(item: Any) -> str:
    return f"{unique_id(item.parent)}::{getattr(item, 'originalname', item.name)}"


def serve_warm(controller: Channel, setup: Setup) -> None:
    """Run a warm host: collect once, then fork a child for each test."""

    def serve(collector: Collector) -> None:
        while order := next_order(controller):
            assert order["kind"] == "test"
            if not (item := collector.prepare(controller, order)):
                continue
            if refusal := collector.why_not_fork():
                controller.send(refusal)
                continue
            relay = Relay(controller)
            if isinstance(child := relay.fork(), Channel):
                rank.run(child, setup, order, item, collector.fingerprints[unique_id(item)])
            relay.serve(child)

    Collector(setup, serve).run()


def _run_cold() -> None:
    host, setup, order = adopt()
    assert order["kind"] == "test"

    def serve(collector: Collector) -> None:
        if item := collector.prepare(host, order):
            host.send({"kind": "collected"})
            host.receive()
            rank.run(host, setup, order, item, collector.fingerprints[unique_id(item)])
        host.receive()

    Collector(setup, serve).run()


if __name__ == "__main__":
    _run_cold()
