"""The one place that starts worlds: which torchruns stay warm, and on which device a job runs."""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_zero3 import libraries
from pytest_zero3.errors import Zero3Error
from pytest_zero3.settings import Settings
from pytest_zero3.world import devices
from pytest_zero3.world.deadlock import STALL
from pytest_zero3.world.job import Job, Rules
from pytest_zero3.world.messages import Order, ScriptOrder, Session, Setup, Test, TestOrder
from pytest_zero3.world.nodes import Followers
from pytest_zero3.world.rank_output import RankOutput
from pytest_zero3.world.records import JobResult
from pytest_zero3.world.torchrun import Torchrun

#: Hosts that may sit idle while a world of another size runs.
MAX_IDLE_HOSTS = 8
#: Tests compare float32 results at float32's precision. NVIDIA's images turn TF32 on.
_NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}


class Launcher:
    """Starts torchruns when jobs need them, and stops them all at `close`.

    ``temporary()`` gives the folder below which worlds keep their files. In the methods that run a
    job, ``entry`` is the module that runs it in the ranks, as in `Setup`.
    """

    def __init__(self, settings: Settings, temporary: Callable[[], Path]) -> None:
        self._settings = settings
        self._temporary = temporary
        self._warm: dict[int, Torchrun] = {}
        self._learned: dict[Torchrun, list[str]] = {}
        self._numbers = itertools.count()
        self._followers: Followers | None = None
        #: Why "auto" means cold for every test, once that is known.
        self._cold_reason: str | None = None
        #: The same for single test modules, by node id. Warm hosts do not import them.
        self._cold_modules: dict[str, str] = {}
        if settings.launch == "auto" and sys.platform != "linux":
            self._cold_reason = f"forking is not safe on {sys.platform}"

    def meet_nodes(self) -> None:
        """Wait for the other nodes, if worlds span several."""
        if self._settings.nnodes > 1:
            self._followers = Followers(self._settings)

    @property
    def mode(self) -> str:
        return "cold" if self._settings.launch == "cold" or self._cold_reason else "warm"

    def device(self, size: int) -> str:
        asked, nodes = self._settings.device, self._settings.nnodes
        if size % nodes:
            raise Zero3Error(
                f"a world of {size} cannot be shared evenly by {nodes} nodes; "
                f"use a --zero-world-size that is a multiple of {nodes}"
            )
        return devices.choose_device(asked, size // nodes, self._gpus)

    @property
    def _gpus(self) -> list[devices.Gpu]:
        return [] if self._settings.device == "cpu" else devices.find_gpus()

    def unused_gpus(self) -> list[str]:
        """A sentence for each GPU that no world will use."""
        return devices.passed_over(self._settings.device, self._gpus)

    def new_folder(self, name: str) -> Path:
        """Make a folder that every rank sees."""
        parent = self._followers.folder if self._followers else self._temporary()
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))

    def run_test(
        self, entry: str, session: Session, test: Test, size: int, rules: Rules, output: RankOutput
    ) -> JobResult:
        """Run a test in a warm world if forking is safe, and otherwise in a cold one."""
        libraries.require("a world", "torch", "deepspeed")
        name = f"zero3/{next(self._numbers)}"
        order: TestOrder = {"kind": "test", "test": test, "env": {}, "name": name, "learned": []}
        module = test["nodeid"].partition("::")[0]
        while self.mode == "warm" and module not in self._cold_modules:
            setup = self._setup(entry, size, session, warm=True)
            result = self._run_warm(setup, order, size, rules, output)
            if not (refusal := result.cannot_fork):
                return result
            if self._settings.launch == "warm":
                raise Zero3Error(f"{refusal['text']}, so they cannot fork; use --zero-launch=cold")
            if refusal["modules"].keys() - self._cold_modules:
                self._cold_modules |= refusal["modules"]
            else:
                self._cold_reason = refusal["text"]
            self._make_room(0)
        result = self._run_cold(self._setup(entry, size, session), order, size, rules, output)
        result.cold_reason = self._cold_modules.get(module, self._cold_reason)
        return result

    def run_script(
        self, entry: str, order: ScriptOrder, size: int, timeout: float, output: RankOutput
    ) -> JobResult:
        libraries.require("a world", "torch", *([] if order["python"] else ["deepspeed"]))
        rules = Rules(timeout, is_script=True)
        return self._run_cold(self._setup(entry, size, None), order, size, rules, output)

    def _setup(self, entry: str, size: int, session: Session | None, warm: bool = False) -> Setup:
        return {
            "kind": "setup",
            "device": self.device(size),
            "entry": entry,
            "warm": warm,
            "session": session,
            "must_fork": self._settings.launch == "warm",
            "cold_modules": list(self._cold_modules) if warm else [],
        }

    def _run_cold(
        self, setup: Setup, order: Order, size: int, rules: Rules, output: RankOutput
    ) -> JobResult:
        torchrun = self._start(setup, size)
        try:
            return self._run(torchrun, order, rules, output)
        finally:
            torchrun.stop()

    def _run_warm(
        self, setup: Setup, order: TestOrder, size: int, rules: Rules, output: RankOutput
    ) -> JobResult:
        if torchrun := self._warm.pop(size, None):
            torchrun.poll(0)
            if torchrun.broken:  # while idle, which is no fault of this test
                self._stop(torchrun)
                torchrun = None
        self._make_room(MAX_IDLE_HOSTS)
        torchrun = torchrun or self._start(setup, size)
        try:
            order = {**order, "learned": self._learned.pop(torchrun, [])}
            result = self._run(torchrun, order, rules, output)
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
        return result

    def _start(self, setup: Setup, size: int) -> Torchrun:
        if self._followers:
            if (node := self._followers.lost()) is not None:
                raise Zero3Error(f"node {node} has left; start the session again on every node")
            self._make_room(0)  # There is one endpoint, so one torchrun at a time.
        # Hosts collect tests for themselves, so their sets must have one order. A script's ranks
        # keep seeds of their own, as under any torchrun.
        seed = os.environ.get("PYTHONHASHSEED", "")
        env = {"PYTHONHASHSEED": "0"} if setup["session"] and not seed.isdigit() else {}
        if setup["device"] == "cuda":
            env |= devices.variables_for(self._gpus) | (_NO_TF32 if setup["session"] else {})
        return Torchrun(size, setup, env, self.new_folder("zero3"), self._followers)

    def _run(self, torchrun: Torchrun, order: Order, rules: Rules, output: RankOutput) -> JobResult:
        if self._followers:  # A lost packet between nodes looks like a deadlock for longer.
            rules = replace(rules, stall=10 * STALL)
        # Hosts hold no GPU, so a lease lasts for one job. Nodes use their first GPUs, unleased.
        leased = torchrun.size if torchrun.device == "cuda" and not self._followers else 0
        gpus = devices.candidates(self._settings.device, self._gpus)
        with devices.visible(gpus, leased, output.say) as variables:
            order = order.copy()
            order["env"] = order["env"] | variables
            result = Job(torchrun, rules, output).run(order)
        result.device, result.mode = torchrun.device, "warm" if torchrun.is_warm else "cold"
        return result

    def _make_room(self, idle_hosts: int) -> None:
        while sum(self._warm) > idle_hosts:
            self._stop(self._warm.pop(next(iter(self._warm))))

    def _stop(self, torchrun: Torchrun) -> None:
        self._learned.pop(torchrun, None)
        torchrun.stop()

    def close(self) -> None:
        self._make_room(0)
        if self._followers:
            self._followers.close()
