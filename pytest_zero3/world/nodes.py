"""Worlds across several nodes. Node 0 is the controller; the others only run its torchruns."""

from __future__ import annotations

import os
import time
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.settings import Settings
from pytest_zero3.world.agents import Agent
from pytest_zero3.world.wire import Channel, Switchboard

_PATIENCE = 600.0


def meeting_place(settings: Settings) -> tuple[tuple[str, int], Path]:
    """The endpoint, and the file through which node 0 tells the others how to reach it."""
    if settings.node_rank >= settings.nnodes:
        raise Zero3Error(f"--zero-node-rank must be below --zero-nnodes ({settings.nnodes})")
    if not (settings.rdzv_endpoint and settings.shared_dir):
        raise Zero3Error(
            "--zero-nnodes also needs --zero-rdzv-endpoint=HOST:PORT and --zero-shared-dir=DIR"
        )
    if not (folder := Path(settings.shared_dir).absolute()).is_dir():
        raise Zero3Error(f"--zero-shared-dir: {folder} is no folder; create it for all nodes")
    return settings.rdzv_endpoint, folder / f"controller-{settings.rdzv_endpoint[1]}.json"


class Followers:
    """Node 0's connections to the other nodes."""

    def __init__(self, settings: Settings) -> None:
        self.endpoint, file = meeting_place(settings)
        self.nodes = settings.nnodes
        self.folder = file.parent
        try:
            self._board = Switchboard(self.endpoint[0])
        except OSError as error:
            raise Zero3Error(
                f"--zero-rdzv-endpoint: cannot listen on {self.endpoint[0]} ({error}); "
                "give an address of node 0"
            ) from None
        file.unlink(missing_ok=True)
        file.touch(mode=0o600)
        try:
            file.write_text(self._board.address)
            deadline = time.monotonic() + _PATIENCE
            while absent := sorted(set(range(1, self.nodes)) - self._board.peers.keys()):
                if time.monotonic() > deadline:
                    raise Zero3Error(
                        f"node {absent[0]} did not join in {_PATIENCE:.0f} s; "
                        f"run the same command there with --zero-node-rank={absent[0]}"
                    )
                self._board.poll(0.2)
        finally:
            file.unlink()

    def start(self, ranks: int, variables: dict[str, str]) -> None:
        for node, channel in self._board.peers.items():
            arguments = list(map(str, [*self.endpoint, self.nodes, node, ranks]))
            channel.send({"kind": "start", "arguments": arguments, "env": variables})

    def stop(self) -> None:
        for channel in self._board.peers.values():
            channel.send({"kind": "stop"})

    def lost(self) -> int | None:
        """A node that has left, if any."""
        self._board.poll(0)
        return next((node for node, channel in self._board.peers.items() if channel.closed), None)

    def close(self) -> None:
        self._board.close()


def follow(settings: Settings) -> int:
    """Serve node 0 until its session ends. Returns how many torchruns that took."""
    _, file = meeting_place(settings)
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            os.listdir(file.parent)  # refreshes a network file system's view of the folder
            channel = Channel.connect(file.read_text(), settings.node_rank)
            break
        except (OSError, ValueError):
            if time.monotonic() > deadline:
                raise Zero3Error(
                    f"node 0 did not appear in {_PATIENCE:.0f} s; run the same command there "
                    "with --zero-node-rank=0"
                ) from None
            time.sleep(0.2)
    agent, served = None, 0
    try:
        while message := channel.receive():
            if agent:
                agent.stop()
                agent = None
            if message["kind"] == "start":
                agent = Agent(message["arguments"], message["env"], file.parent)
                served += 1
    finally:
        if agent:
            agent.stop()
        channel.close()
    return served
