"""The controller's torchruns: which to keep warm, and on which device and GPUs a job runs."""

from __future__ import annotations

import itertools
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_zero3 import libraries
from pytest_zero3.errors import Zero3Error
from pytest_zero3.settings import Settings
from pytest_zero3.world import devices, parameters
from pytest_zero3.world.console import Console
from pytest_zero3.world.deadlock import STALL
from pytest_zero3.world.job import Job, Rules
from pytest_zero3.world.nodes import Followers
from pytest_zero3.world.records import JobResult
from pytest_zero3.world.torchrun import Torchrun
from pytest_zero3.world.wire import Message

#: Hosts that may sit idle while a world of another size runs.
MAX_IDLE_HOSTS = 8


class Pool:
    """Starts torchruns when jobs need them, and stops them all at ``close``."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._path = list(sys.path)
        self._warm: dict[int, Torchrun] = {}
        self._learned: dict[Torchrun, list[str]] = {}
        self._numbers = itertools.count()
        self.followers: Followers | None = None
        #: Why "auto" means cold for every test, once that is known.
        self._cold_reason: str | None = None
        #: The same for single test modules, by node id. Warm hosts do not import them.
        self._cold_modules: dict[str, str] = {}
        if settings.launch == "auto" and sys.platform != "linux":
            self._cold_reason = f"forking is not safe on {sys.platform}"

    @property
    def launch(self) -> str:
        return "cold" if self._settings.launch == "cold" or self._cold_reason else "warm"

    def device(self, size: int) -> str:
        asked, nodes = self._settings.device, self._settings.nnodes
        if size % nodes:
            raise Zero3Error(
                f"a world of {size} cannot be shared evenly by {nodes} nodes; "
                f"use a --zero-world-size that is a multiple of {nodes}"
            )
        gpus = [] if asked == "cpu" else devices.find_gpus()
        return devices.choose_device(asked, size // nodes, gpus)

    def new_folder(self, name: str) -> Path:
        """A folder that every rank sees."""
        if self.followers:
            parent = self.followers.folder
        else:
            parent = self._config._tmp_path_factory.getbasetemp()  # type: ignore[attr-defined]
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))

    def run_test(self, size: int, rules: Rules, job: Message) -> JobResult:
        module = job["nodeid"].partition("::")[0]
        while self.launch == "warm" and module not in self._cold_modules:
            result = self._run_warm(size, rules, job)
            if not (refusal := result.cannot_fork):
                return result
            if self._settings.launch == "warm":
                raise Zero3Error(f"{refusal['text']}, so they cannot fork; use --zero-launch=cold")
            if refusal["modules"].keys() - self._cold_modules:
                self._cold_modules |= refusal["modules"]
            else:
                self._cold_reason = refusal["text"]
            self._make_room(0)
        result = self._run_cold("collector", size, rules, job | {"learned": []})
        result.cold_reason = self._cold_modules.get(module, self._cold_reason)
        return result

    def run_script(self, size: int, timeout: float, job: Message) -> JobResult:
        return self._run_cold("script", size, Rules(timeout, is_script=True), job)

    def _run_cold(self, child: str, size: int, rules: Rules, job: Message) -> JobResult:
        torchrun = self._start(size, {"launch": "cold", "child": child})
        try:
            result = self._run(torchrun, rules, job)
        finally:
            torchrun.stop()
        result.launch = "cold"
        return result

    def _run_warm(self, size: int, rules: Rules, job: Message) -> JobResult:
        if torchrun := self._warm.pop(size, None):
            torchrun.poll(0)
            if torchrun.broken:  # while idle, which is no fault of this test
                self._stop(torchrun)
                torchrun = None
        self._make_room(MAX_IDLE_HOSTS)
        torchrun = torchrun or self._start(size, {"launch": "warm"})
        try:
            learned = self._learned.pop(torchrun, [])
            result = self._run(torchrun, rules, job | {"learned": learned})
        except BaseException:
            self._stop(torchrun)
            raise
        if torchrun.broken:
            self._stop(torchrun)
        else:
            self._warm[size] = torchrun
            # Every host imports what any rank did, so that ranks stay alike.
            lists = [record.farewell["learned"] for record in result.ranks if record.farewell]
            self._learned[torchrun] = list(dict.fromkeys(itertools.chain(*lists)))
        result.launch = "warm"
        return result

    def _start(self, size: int, mode: Message) -> Torchrun:
        libraries.require("a world", "torch", "deepspeed")
        if self.followers:
            if (node := self.followers.lost()) is not None:
                raise Zero3Error(f"node {node} has left; start the session again on every node")
            self._make_room(0)  # there is one endpoint, so one torchrun at a time
        invocation, device = self._config.invocation_params, self.device(size)
        setup = mode | {
            "args": [str(argument) for argument in invocation.args],
            "plugins": [plugin for plugin in invocation.plugins or () if isinstance(plugin, str)],
            "cwd": str(invocation.dir),
            "path": self._path,
            "device": device,
            "pdb_rank": min(self._settings.pdb_rank, size - 1),
            "must_fork": self._settings.launch == "warm",
            "cold_modules": list(self._cold_modules) if mode["launch"] == "warm" else [],
            # A script's ranks keep seeds of their own, as under any torchrun.
            "env": {} if mode.get("child") == "script" else parameters.hash_seed(),
        }
        return Torchrun(size, device, setup, self.new_folder("zero3"), self.followers)

    def _run(self, torchrun: Torchrun, rules: Rules, job: Message) -> JobResult:
        console = Console.of(self._config, torchrun.size, rules.is_script)
        if self.followers:  # A lost packet between nodes looks like a deadlock for longer.
            rules = replace(rules, stall=10 * STALL)
        watch = Job(torchrun, rules, console)
        # Hosts hold no GPU, so a lease lasts for one job. Nodes use their first GPUs, unleased.
        leased = torchrun.size if torchrun.device == "cuda" and not self.followers else 0
        with devices.visible(leased) as variables:
            name = f"zero3/{next(self._numbers)}"
            result = watch.run(job | {"name": name, "env": job["env"] | variables})
        result.device = torchrun.device
        return result

    def _make_room(self, idle_hosts: int) -> None:
        while sum(self._warm) > idle_hosts:
            self._stop(self._warm.pop(next(iter(self._warm))))

    def _stop(self, torchrun: Torchrun) -> None:
        self._learned.pop(torchrun, None)
        torchrun.stop()

    def close(self) -> None:
        self._make_room(0)
        if self.followers:
            self.followers.close()
