"""The connections that carry `messages` between the controller, hosts and children."""

from __future__ import annotations

import hmac
import json
import secrets
import selectors
import socket
import threading
import time
from collections import deque

from pytest_zero3.world.messages import Message

ADDRESS_VARIABLE = "PYTEST_ZERO3_CONTROLLER"
#: A folder with a short path for the sockets of multiprocessing, which goes with the torchrun.
SOCKETS_VARIABLE = "PYTEST_ZERO3_SOCKETS"
_MAX_GREETING = 1024
_EPOCH = time.time() - time.monotonic()


def clock() -> float:
    """The time to put in a message. It never jumps, and all processes agree on it."""
    return _EPOCH + time.monotonic()


class Channel:
    """One end of a connection. Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(None)
        self.socket = connection
        self.closed = False
        self.inbox: deque[Message] = deque()
        self._partial = bytearray()
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, address: str, name: int) -> Channel:
        """Join the switchboard whose ``address`` this is, as the peer ``name``."""
        host, port, token = json.loads(address)
        channel = cls(socket.create_connection((host, port), timeout=30))
        channel.send({"kind": "hello", "token": token, "name": name})
        return channel

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message) -> bool:
        """Send a message. Returns False if the other end has gone."""
        line = json.dumps(message, default=str, skipkeys=True).encode() + b"\n"
        try:
            with self._sending:
                self.socket.sendall(line)
        except OSError:
            return False
        return True

    def read(self, limit: int | None = None) -> None:
        """Read once, and put the complete messages in the inbox."""
        try:
            data = self.socket.recv(limit or 1 << 18)
        except OSError:
            data = b""
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self.inbox.extend(json.loads(line) for line in lines)
        self.closed = not data or (limit is not None and len(self._partial) >= limit)

    def receive(self) -> Message | None:
        """Wait for the next message. None once the other end has gone."""
        while not self.inbox and not self.closed:
            self.read()
        return self.inbox.popleft() if self.inbox else None

    def close(self) -> None:
        self.closed = True
        self.socket.close()


class Switchboard:
    """Listens for numbered peers, and hears only those that greet it with its own token."""

    def __init__(self, host: str) -> None:
        self._server = socket.create_server((host, 0), backlog=1024)
        self._token = secrets.token_hex(16)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self.address = json.dumps([host, self._server.getsockname()[1], self._token])
        self.peers: dict[int, Channel] = {}

    def poll(self, timeout: float) -> list[tuple[int, Message]]:
        """What peers have sent. A peer's first message is "hello" and its last is "lost"."""
        heard: list[tuple[int, Message]] = []
        for key, _ in self._selector.select(timeout):
            if not isinstance(channel := key.fileobj, Channel):
                self._selector.register(Channel(self._server.accept()[0]), selectors.EVENT_READ)
                continue
            if (name := key.data) is None:
                name = self._admit(channel)
            else:
                channel.read()
            if name is not None:
                heard += [(name, message) for message in channel.inbox]
                channel.inbox.clear()
            if channel.closed:
                self._selector.unregister(channel)
                channel.close()
                if name is not None:
                    heard.append((name, {"kind": "lost"}))
        return heard

    def _admit(self, channel: Channel) -> int | None:
        try:
            channel.read(_MAX_GREETING)
            if not channel.inbox:
                return None
            hello = channel.inbox[0]
            if hello["kind"] == "hello" and hmac.compare_digest(hello["token"], self._token):
                name = int(hello["name"])
                self.peers[name] = channel
                self._selector.modify(channel, selectors.EVENT_READ, name)
                return name
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        channel.closed = True
        return None

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, Channel):
                key.fileobj.close()
        self._selector.close()
        self._server.close()
