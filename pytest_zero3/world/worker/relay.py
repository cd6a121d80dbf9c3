"""A host's watch over one child: its messages, its output and its end go to the controller."""

from __future__ import annotations

import codecs
import contextlib
import faulthandler
import os
import select
import signal
import socket
import subprocess
import sys
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.world.messages import NEEDS_RECEIPT, Order, Setup
from pytest_zero3.world.processes import die_with_parent, kill_group
from pytest_zero3.world.wire import SOCKETS_VARIABLE, Channel, clock
from pytest_zero3.world.worker import aborting, forking

#: Makes a child print every thread's stack. Nothing else uses it, and by default it is ignored.
_DUMP_SIGNAL = signal.SIGURG
_SIGNALS = {"kill": signal.SIGKILL, "dump": _DUMP_SIGNAL, "abort": aborting.SIGNAL}
_PIPE_SIZE = 1 << 20


def next_order(controller: Channel) -> Order | None:
    """Wait for a job, passing over messages meant for a child that has already ended."""
    while message := controller.receive():
        if message["kind"] == "test" or message["kind"] == "script":
            return message
    return None


def _use_shared_folder(process: Any, _: list[str]) -> None:
    process.current_process()._config["tempdir"] = os.environ[SOCKETS_VARIABLE]


def _settle_in() -> None:
    patching.edit("shared-socket-folder")(_use_shared_folder)
    die_with_parent()
    faulthandler.enable(2)
    faulthandler.register(_DUMP_SIGNAL, 2)


def adopt() -> tuple[Channel, Setup, Order]:
    """In a spawned child, connect to the host and receive the set-up and the order."""
    _settle_in()
    host = Channel(socket.socket(fileno=int(sys.argv[1])))
    host.socket.set_inheritable(False)
    setup, order = host.receive(), next_order(host)
    if not (setup and setup["kind"] == "setup" and order):
        sys.exit("pytest-zero3: the host has gone")
    return host, setup, order


class Relay:
    """The pipes and the channel of one child. Call `fork` or `spawn`, then `serve` in the host."""

    def __init__(self, controller: Channel) -> None:
        self._controller = controller
        ours, self._theirs = socket.socketpair()
        self._child = Channel(ours)
        (out, self._stdout), (err, self._stderr) = os.pipe(), os.pipe()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {out: ("stdout", decoder("replace")), err: ("stderr", decoder("replace"))}

    def fork(self) -> int | Channel:
        """Fork. Returns the child's pid in the host, and the channel to the host in the child."""
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := forking.fork():
            return pid
        os.setpgid(0, 0)
        os.dup2(self._stdout, 1)
        os.dup2(self._stderr, 2)
        for descriptor in (self._stdout, self._stderr, *self._streams):
            os.close(descriptor)
        self._controller.close()
        self._child.close()
        _settle_in()
        return Channel(self._theirs)

    def spawn(self, command: list[str], setup: Setup, order: Order) -> int:
        self._process = subprocess.Popen(
            [*command, str(self._theirs.fileno())],
            env=os.environ | order["env"],
            stdout=self._stdout,
            stderr=self._stderr,
            pass_fds=[self._theirs.fileno()],
            start_new_session=True,
        )
        self._child.send(setup)
        self._child.send(order)
        return self._process.pid

    def serve(self, pid: int) -> None:
        """Relay until the child has ended, then end whatever it left running."""
        self._theirs.close()
        os.close(self._stdout)
        os.close(self._stderr)
        self._controller.send({"kind": "spawned", "pid": pid})
        while (status := self._status(pid)) is None:
            self._obey(pid)
            watched: list[int | Channel] = [
                *self._streams,
                *(c for c in (self._controller, self._child) if not c.closed),
            ]
            # A child's channel closes as it dies, a moment before it can be reaped.
            ready = select.select(watched, [], [], 0.001 if self._child.closed else 0.2)[0]
            if self._controller in ready:
                self._controller.read()
            self._forward()
        kill_group(pid)
        self._forward()
        for descriptor in self._streams:
            os.close(descriptor)
        self._child.close()
        self._controller.send({"kind": "exited", "status": status, "time": clock()})

    def _status(self, pid: int) -> int | None:
        changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
        if changed and os.WIFSTOPPED(status):
            name = signal.Signals(os.WSTOPSIG(status)).name
            self._controller.send({"kind": "stopped", "signal": name})
        elif changed:
            return os.waitstatus_to_exitcode(status)
        return None

    def _obey(self, pid: int) -> None:
        orders = self._controller.inbox
        if self._controller.closed:
            # torchrun is about to kill this host, which may not live to clear up after the child.
            kill_group(pid)
            orders.append({"kind": "kill"})
        while orders:
            order = orders.popleft()
            if order["kind"] in _SIGNALS:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, _SIGNALS[order["kind"]])
            else:
                self._child.send(order)

    def _forward(self) -> None:
        while not self._child.closed and select.select([self._child], [], [], 0)[0]:
            self._child.read()
        # Output goes first. A child that asks for a receipt writes no more until it has one, so
        # all that it printed in a phase arrives before that phase's report.
        for descriptor in select.select(list(self._streams), [], [], 0)[0]:
            name, decoder = self._streams[descriptor]
            if data := os.read(descriptor, _PIPE_SIZE):
                self._controller.send(
                    {"kind": "output", "stream": name, "text": decoder.decode(data)}
                )
            else:
                del self._streams[descriptor]
                os.close(descriptor)
        while self._child.inbox:
            message = self._child.inbox.popleft()
            self._controller.send(message)
            if message["kind"] in NEEDS_RECEIPT:
                self._child.send({"kind": "receipt"})
