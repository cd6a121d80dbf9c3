"""The controller's handle on one torchrun and its hosts."""

from __future__ import annotations

import sys
from pathlib import Path

from pytest_zero3.world.agents import Agent
from pytest_zero3.world.messages import FromController, Message, Setup
from pytest_zero3.world.nodes import Followers
from pytest_zero3.world.processes import describe_exit, kill_group
from pytest_zero3.world.wire import ADDRESS_VARIABLE, Switchboard

_LOOPBACK = "127.0.0.1"


def world_environment(device: str, nodes: int) -> dict[str, str]:
    """What every process of a world has on top of the controller's environment."""
    variables = {
        "DS_ACCELERATOR": device,
        # A child hangs in OpenMP or in the tokenizers' pool once its parent has used them.
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        # Without this, torch.cuda.is_available() starts CUDA and spoils later forks.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if nodes == 1:
        interface = "lo" if sys.platform == "linux" else "lo0"
        variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return variables


class Torchrun:
    """A torchrun with a host per rank.

    It starts at once and without waiting. Each host is sent ``setup`` when it calls in, and then
    any job. Once a host or torchrun itself is lost, ``broken`` says how and it serves no more.
    """

    def __init__(
        self,
        size: int,
        setup: Setup,
        env: dict[str, str],
        folder: Path,
        followers: Followers | None,
    ) -> None:
        self.size = size
        self.device, self.is_warm = setup["device"], setup["warm"]
        self.broken: str | None = None
        self._setup = setup
        self._followers = followers
        self._waiting: dict[int, list[FromController]] = {rank: [] for rank in range(size)}
        self._children: dict[int, int] = {}
        host, port = followers.endpoint if followers else (_LOOPBACK, 0)
        nodes = followers.nodes if followers else 1
        self._ranks_here = size // nodes
        self._board = Switchboard(host)
        variables = world_environment(self.device, nodes) | env
        variables[ADDRESS_VARIABLE] = self._board.address
        arguments = [host, port, nodes, 0, self._ranks_here]
        self._agent = Agent(list(map(str, arguments)), variables, folder)
        if followers:
            followers.start(self._ranks_here, variables)

    def send(self, rank: int, message: FromController) -> None:
        if rank in self._waiting:
            self._waiting[rank].append(message)
        else:
            self._board.peers[rank].send(message)

    def poll(self, timeout: float) -> list[tuple[int, Message]]:
        heard = self._board.poll(timeout)
        for rank, message in heard:
            if message["kind"] == "hello":
                for queued in (self._setup, *self._waiting.pop(rank)):
                    self.send(rank, queued)
            elif message["kind"] == "spawned" and rank < self._ranks_here:
                self._children[rank] = message["pid"]
            elif message["kind"] == "exited":
                self._children.pop(rank, None)
            elif message["kind"] == "lost":
                self.broken = self.broken or f"the host of rank {rank} died"
        status = self._agent.process.poll()
        # Hosts die with torchrun, so its death by a signal is the cause of theirs.
        if status is not None and (status < 0 or not self.broken):
            self.broken = f"torchrun {describe_exit(status)}"
        return heard

    def log_tail(self) -> str:
        lines = self._agent.log.read_text(errors="replace").splitlines()
        return "\n".join([*lines[-40:], f"(all of torchrun's output: {self._agent.log})"])

    def stop(self) -> None:
        self._agent.stop()
        # A child whose host was killed is no descendant of torchrun any more.
        for pid in self._children.values():
            kill_group(pid)
        self._board.close()
        if self._followers:
            self._followers.stop()
