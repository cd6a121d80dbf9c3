"""The settings of a session's worlds, and how each is read from text.

Every pytest run imports this module, so it stays small. PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

MAX_WORLD_SIZE = 1024
#: In the ranks of a test, this variable names the folder that they share.
FOLDER_VARIABLE = "PYTEST_ZERO3_TMP_PATH"


def _whole(value: object, low: int, high: int, what: str) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 9 and low <= int(text) <= high):
        raise ValueError(f"{text!r} is not {what}; use a whole number from {low} to {high}")
    return int(text)


def _several(value: object) -> list[object]:
    if isinstance(value, list | tuple | set | range):
        return [part for each in value for part in _several(each)] or [""]
    return [*str(value).replace(",", " ").split()] or [""]


def stages(value: object) -> tuple[int, ...]:
    return tuple(sorted({_whole(each, 0, 3, "a ZeRO stage") for each in _several(value)}))


def sizes(value: object) -> tuple[int, ...]:
    found = {_whole(each, 1, MAX_WORLD_SIZE, "a world size") for each in _several(value)}
    return tuple(sorted(found))


def seconds(value: object) -> float:
    try:
        if 0 < (number := float(str(value))) < float("inf"):
            return number
    except ValueError:
        pass
    raise ValueError(f"{value!r} is not a timeout; use a number of seconds above 0")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if (word := value.strip().lower()) not in choices:
            raise ValueError(f"{value!r} is unknown; use one of {', '.join(choices)}")
        return word

    return parse


def _rank(value: str) -> int:
    return _whole(value, 0, MAX_WORLD_SIZE - 1, "a rank")


def _nodes(value: str) -> int:
    return _whole(value, 1, MAX_WORLD_SIZE, "a number of nodes")


def _endpoint(value: str) -> tuple[str, int]:
    host, _, port = value.rpartition(":")
    if not host:
        raise ValueError(f"{value!r} is not an endpoint; use HOST:PORT of node 0")
    return host, _whole(port, 1, 65535, "a port")


class Settings(NamedTuple):
    stage: tuple[int, ...] = (2, 3)
    world_size: tuple[int, ...] = (2,)
    device: str = "auto"
    timeout: float = 120.0
    launch: str = "auto"
    report: str | None = None
    pdb_rank: int = 0
    nnodes: int = 1
    node_rank: int = 0
    rdzv_endpoint: tuple[str, int] | None = None
    shared_dir: str | None = None
    bisect_exit: bool = False
    #: The fields set on the command line.
    typed: frozenset[str] = frozenset()
    #: The fields set on the command line or in the ini file.
    given: frozenset[str] = frozenset()


#: For each field of `Settings`: its parser, and the placeholder and text for ``--help``.
OPTIONS: dict[str, tuple[Callable[[Any], object], str, str]] = {
    "stage": (stages, "LIST", "ZeRO stages, of 0 to 3 (default: 2,3)"),
    "world_size": (sizes, "LIST", "ranks per world (default: 2)"),
    "device": (_one_of("auto", "cpu", "cuda"), "auto|cpu|cuda", "auto: cuda given a GPU per rank"),
    "timeout": (seconds, "SECONDS", "deadline per test, not counting start-up (default: 120)"),
    "launch": (_one_of("auto", "warm", "cold"), "auto|warm|cold", "fork, or torchrun, per test"),
    "report": (str, "FILE", "write results, versions and shims as JSON"),
    "pdb_rank": (_rank, "RANK", "the rank that breakpoint() and --pdb stop on (default: 0)"),
    "nnodes": (_nodes, "N", "nodes that each world spans (default: 1)"),
    "node_rank": (_rank, "K", "which of several nodes this is (default: 0)"),
    "rdzv_endpoint": (_endpoint, "HOST:PORT", "torchrun's rendezvous on node 0"),
    "shared_dir": (str, "DIR", "a folder that every node sees under the same path"),
}


def flag(name: str) -> str:
    return "--zero-" + name.replace("_", "-")
