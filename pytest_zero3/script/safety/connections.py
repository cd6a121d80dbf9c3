"""Tells whether a program's connection could be a write to the Hub that nothing screens."""

from __future__ import annotations

import contextlib
import socket
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from pytest_zero3.script.safety.ledger import Ledger
from pytest_zero3.script.safety.startup import sitecustomize


def is_screened(pid: int, ledger: Ledger) -> bool:
    """Whether `sitecustomize` looks at that process's requests."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if descriptor.readlink() == ledger.refusals_file:
                return True
    return False


def leads_to_hub(address: str, port: int) -> bool:
    """Whether this is a Hub's address, or that of a proxy, behind which there is no telling."""
    proxies = [url for scheme, url in urllib.request.getproxies().items() if scheme != "no"]
    for url in [*sitecustomize.hubs(), *proxies]:
        place = urlsplit(url if "://" in url else f"http://{url}")
        if port in ([place.port] if place.port else [22, 80, 443]):
            with contextlib.suppress(OSError):
                if any(each[4][0] == address for each in socket.getaddrinfo(place.hostname, port)):
                    return True
    return False
