"""One test on one rank: join a new process group, run pytest's protocol, stream the reports."""

from __future__ import annotations

import contextlib
import io
import os
import pdb
import random
import re
import sys
import traceback
import warnings
from collections.abc import Generator
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import pytest
from _pytest.runner import runtestprotocol
from _pytest.skipping import xfailed_key

from pytest_zero3.frameworks import engines, shims
from pytest_zero3.world import examples, preload
from pytest_zero3.world.facts import describe_error, describe_process
from pytest_zero3.world.heartbeat import Heartbeat, collective_counts
from pytest_zero3.world.wire import Channel, Message, clock

#: The controller keeps the deadlines. This only has to outlast a debugging session.
_GROUP_TIMEOUT = timedelta(hours=12)

FOLDER_VARIABLE = "PYTEST_ZERO3_TMP_PATH"


def _join(device: str, name: str) -> None:
    import deepspeed
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        raise RuntimeError(
            "a process group was started while tests were being imported; "
            "leave that to zero_world, which gives each test a new one"
        )
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif sys.platform == "linux":
        # gloo's threads spin on locks. Under this policy one that wakes does not push aside the
        # thread that holds the lock, which matters where there are few cores.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.PrefixStore(name, store),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=_GROUP_TIMEOUT,
    )
    deepspeed.init_distributed()  # or DeepSpeed takes this for a world of one
    # Ranks agree on the models they build, and a test does not depend on those before it.
    torch.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    random.seed(0)


def _spare_deepspeeds_deprecations() -> None:
    """Under a bare ``error`` filter, show what DeepSpeed and torch deprecate among themselves.

    DeepSpeed calls functions that torch has deprecated, so no engine could be built otherwise. A
    filter that names a category, a message or a module still makes these errors.
    """
    filters: list[Any] = warnings.filters  # type: ignore[assignment]
    for place, (action, message, category, module, _) in enumerate(filters):
        if (action, message, category, module) == ("error", None, Warning, None):
            theirs = re.compile(r"(torch|deepspeed)(\.|$)")
            kinds = (DeprecationWarning, FutureWarning)
            filters[place:place] = [("default", None, kind, theirs, 0) for kind in kinds]
            return


class _RemoteInput(io.TextIOBase):
    """Standard input for pdb: each line is typed at the controller's terminal."""

    def __init__(self, host: Channel) -> None:
        self._host = host

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        sys.stdout.flush()
        self._host.send("prompt")
        return str((self._host.receive() or {}).get("line", ""))


class _Streamer:
    """The child's plugin: what pytest would print here goes to the controller."""

    def __init__(self, host: Channel, config: pytest.Config) -> None:
        self._host = host
        self._config = config
        self._mute()

    def _mute(self, muted: bool = True) -> None:
        if self._config.pluginmanager.has_plugin("terminalreporter"):
            self._config.get_terminal_writer()._file = io.StringIO() if muted else sys.stdout

    def _send(self, kind: str, **fields: Any) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        self._host.send(kind, receipt=True, **fields)
        self._host.receive()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        # Ahead of plugins that rerun or fork tests, which would put the ranks out of step.
        _spare_deepspeeds_deprecations()
        runtestprotocol(item, nextitem=None)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield
        engines.verify_any(item.callspec.params["_zero_shape"].stage)  # type: ignore[attr-defined]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        xfail = item.stash.get(xfailed_key, None)
        accepts_any = xfail and xfail.raises is None and not item.config.option.runxfail
        report.zero3_rank = {  # type: ignore[attr-defined]
            "error": describe_error(call.excinfo.value) if call.excinfo else None,
            "xfail": xfail.reason if xfail and accepts_any else None,
        }
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._send("report", report=data)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._host.send(
                "warning",
                classes=[
                    [each.__module__, each.__name__] for each in warning_message.category.mro()
                ],
                message=str(warning_message.message),
                filename=warning_message.filename,
                lineno=warning_message.lineno,
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_exception_interact(self) -> None:
        if self._config.option.usepdb:
            self.pytest_enter_pdb()

    def pytest_enter_pdb(self) -> None:
        self._send("debugging")
        self._mute(False)
        sys.stdin = _RemoteInput(self._host)

    def pytest_leave_pdb(self) -> None:
        self._mute()


def _run(host: Channel, setup: Message, job: Message, item: pytest.Item) -> None:
    imported_before = set(sys.modules)
    os.environ.update(job["env"])
    shims.switch_off(job["without_shims"])
    number = int(os.environ["RANK"])
    config = item.config
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._given_basetemp, factory._basetemp = Path(job["folder"], f"rank{number}"), None
    if number != setup["pdb_rank"]:
        pdb.set_trace = lambda *args, **kwargs: None
    if job["example"]:
        examples.bind(item, job["example"])
    _join(setup["device"], job["name"])
    host.send("began", parameters=job["parameters"])
    # It outlasts the test, whose threads may still enter a collective that another rank waits in.
    Heartbeat(host).start()
    config.pluginmanager.register(_Streamer(host, config))
    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    # The child is killed rather than left to exit, so coverage cannot save on its way out.
    if (coverage := sys.modules.get("coverage")) and (measuring := coverage.Coverage.current()):
        measuring.stop()
        measuring.save()
    learned = preload.worth_learning(imported_before)
    host.send(
        "done", time=clock(), counts=collective_counts(), learned=learned, **describe_process()
    )


def run(host: Channel, setup: Message, job: Message, item: pytest.Item) -> NoReturn:
    try:
        _run(host, setup, job, item)
        # Peers may still be reading what this rank sent, so it stays until the host ends it.
        host.receive()
    except pytest.exit.Exception as error:
        host.send("quit", text=error.msg, status=error.returncode)
        host.receive()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
