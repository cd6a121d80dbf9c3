"""Stops every HTTP request that could change something on the Hub, before a byte is sent.

It looks at what goes into a socket, so it holds for any HTTP client and any huggingface_hub. Each
Python that a tiny run starts imports it as ``sitecustomize``, so it uses the standard library
alone.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import re
import socket
import ssl
import sys
from typing import Any
from urllib.parse import urlsplit

#: Names the file of `Ledger.refusals`.
REFUSALS_VARIABLE = "PYTEST_ZERO3_REFUSALS"
PUBLIC_HUBS = ("https://huggingface.co", "https://hf.co")

_REQUEST = re.compile(rb"([A-Z]{3,7}) (\S+) HTTP/1\.[01]\r\n")
_HOST = re.compile(r"\r\nhost: *([^\r]*)")
#: Questions that are asked by POST.
_READS = re.compile(r"/paths-info(/[^/]*)?$|^/api/validate-yaml$|/git-upload-pack$")


class HubWriteRefused(Exception):
    """Not an ``OSError``, which clients would try again."""


def hubs() -> list[str]:
    return [os.environ["HF_ENDPOINT"], *PUBLIC_HUBS] if os.getenv("HF_ENDPOINT") else [*PUBLIC_HUBS]


def _authority(netloc: str) -> str:
    return re.sub(r"^.*@|^www\.|:(80|443)$", "", netloc.lower())


def hub_write(data: bytes) -> str | None:
    """The method and path, if these bytes begin a request that could change the Hub."""
    if not (request := _REQUEST.match(data)):
        return None
    method, path = request[1].decode(), urlsplit(request[2].decode("latin-1")).path
    is_read = method in ("GET", "HEAD", "OPTIONS", "CONNECT") or _READS.search(path)
    if is_read and "/xet-write-token" not in path:
        return None
    head = data.partition(b"\r\n\r\n")[0].decode("latin-1").lower()
    host = _HOST.search(head)
    by_name = host and _authority(host[1]) in {_authority(urlsplit(hub).netloc) for hub in hubs()}
    # huggingface_hub can be given any endpoint, and it also calls inference servers.
    by_client = "hf_hub/" in head and ("/api/" in path or ".git/" in path) and "/v1/" not in path
    return f"{method} {path}" if by_name or by_client else None


def _screen(owner: type, name: str, refusals: str) -> None:
    original = getattr(owner, name)

    def send(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if request := hub_write(bytes(memoryview(data).cast("B")[:16384])):
            message = (
                f"a tiny run changes nothing on the Hub, so {request} was not sent; "
                "take that line out of the script"
            )
            with open(refusals, "a") as file:
                file.write(json.dumps(message) + "\n")
            raise HubWriteRefused(message)
        return original(self, data, *args, **kwargs)

    setattr(owner, name, send)


def install(refusals: str) -> None:
    _screen(socket.socket, "send", refusals)
    _screen(socket.socket, "sendall", refusals)
    _screen(ssl.SSLSocket, "send", refusals)
    _screen(ssl.SSLSocket, "write", refusals)
    _screen(ssl.SSLObject, "write", refusals)
    # The sign of a screened process. Like the screen, it survives a fork and not an exec.
    os.open(refusals, os.O_RDONLY)


def _run_the_shadowed_one() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if os.path.exists(os.environ.get(REFUSALS_VARIABLE, "")):
        install(os.environ[REFUSALS_VARIABLE])
    _run_the_shadowed_one()
