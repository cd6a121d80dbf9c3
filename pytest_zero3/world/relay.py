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

from wrapt import register_post_import_hook

from pytest_zero3.world import forking
from pytest_zero3.world.processes import die_with_parent, kill_group
from pytest_zero3.world.wire import SOCKETS_VARIABLE, Channel, Message, clock

#: Makes a child print every thread's stack. Nothing else uses it, and by default it is ignored.
_DUMP_SIGNAL = signal.SIGURG
_PIPE_SIZE = 1 << 20


def next_job(controller: Channel) -> Message | None:
    """Wait for a job, passing over orders meant for a child that had already ended."""
    while (message := controller.receive()) and message["kind"] != "job":
        pass
    return message


def _use_shared_folder(process: Any) -> None:
    process.current_process()._config["tempdir"] = os.environ[SOCKETS_VARIABLE]


def _settle_in() -> None:
    # DataLoader workers would each make a folder for their sockets, and leave it when killed.
    for package in ("multiprocessing", "multiprocess"):
        register_post_import_hook(_use_shared_folder, f"{package}.process")
    die_with_parent()
    faulthandler.enable(2)
    faulthandler.register(_DUMP_SIGNAL, 2)


def adopt() -> tuple[Channel, Message, Message]:
    """In a spawned child: the channel to its host, the set-up and the job."""
    _settle_in()
    host = Channel(socket.socket(fileno=int(sys.argv[1])))
    host.socket.set_inheritable(False)
    if not (first := host.receive()):
        sys.exit("pytest-zero3: the host has gone")
    return host, first["setup"], first["job"]


class Relay:
    """Made before the child. Call ``fork`` or ``spawn``, then ``serve`` in the host."""

    def __init__(self, controller: Channel) -> None:
        self._controller = controller
        ours, self._theirs = socket.socketpair()
        self._child = Channel(ours)
        (out, self._stdout), (err, self._stderr) = os.pipe(), os.pipe()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {out: ("stdout", decoder("replace")), err: ("stderr", decoder("replace"))}

    def fork(self) -> int | Channel:
        """The child's pid in the host; the channel to the host in the child."""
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

    def spawn(self, command: list[str], setup: Message, job: Message) -> int:
        self._process = subprocess.Popen(
            [*command, str(self._theirs.fileno())],
            env=os.environ | job["env"],
            stdout=self._stdout,
            stderr=self._stderr,
            pass_fds=[self._theirs.fileno()],
            start_new_session=True,
        )
        self._child.send("job", setup=setup, job=job)
        return self._process.pid

    def serve(self, pid: int) -> None:
        """Relay until the child has ended, then end whatever it left running."""
        self._theirs.close()
        os.close(self._stdout)
        os.close(self._stderr)
        self._controller.send("spawned", pid=pid)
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
        self._controller.send("exited", status=status, time=clock())

    def _status(self, pid: int) -> int | None:
        changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
        if changed and os.WIFSTOPPED(status):
            self._controller.send("stopped", signal=signal.Signals(os.WSTOPSIG(status)).name)
        elif changed:
            return os.waitstatus_to_exitcode(status)
        return None

    def _obey(self, pid: int) -> None:
        orders = self._controller.inbox
        if self._controller.closed:
            orders.append({"kind": "kill"})
        while orders:
            order = orders.popleft()
            if order["kind"] in ("kill", "dump"):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL if order["kind"] == "kill" else _DUMP_SIGNAL)
            else:
                self._child.send(**order)

    def _forward(self) -> None:
        while not self._child.closed and select.select([self._child], [], [], 0)[0]:
            self._child.read()
        # Output goes first. A child that asks for a receipt writes no more until it has one, so
        # all that it printed in a phase arrives before that phase's report.
        for descriptor in select.select(list(self._streams), [], [], 0)[0]:
            name, decoder = self._streams[descriptor]
            if data := os.read(descriptor, _PIPE_SIZE):
                self._controller.send("output", stream=name, text=decoder.decode(data))
            else:
                del self._streams[descriptor]
                os.close(descriptor)
        while self._child.inbox:
            message = self._child.inbox.popleft()
            self._controller.send(**message)
            if message.get("receipt"):
                self._child.send("receipt")
