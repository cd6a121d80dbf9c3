"""What a child tells the controller about an exception, and about itself."""

from __future__ import annotations

import re

from pytest_zero3.patching.apply import shims_in_force
from pytest_zero3.world.messages import Error, Farewell
from pytest_zero3.world.wire import clock
from pytest_zero3.world.worker import imported
from pytest_zero3.world.worker.heartbeat import collective_counts

# How gloo, NCCL and the store say that another rank has gone.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Socket closed|Socket unexpectedly"
    r"|remote process exit|NCCL communicator was aborted|ncclRemoteError"
)
_MAX_MESSAGE = 20_000


def _message(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_MESSAGE]
    except Exception:
        return "<unprintable>"


def _is_echo(error: BaseException) -> bool:
    """Whether torch.distributed lost a peer, or a library has wrapped the error that says so."""
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    for each in chain:
        text = _message(each)
        from_torch = "gloo" in text.lower() or "NCCL" in text or "Dist" in type(each).__name__
        if isinstance(each, RuntimeError) and from_torch and _PEER_GONE.search(text):
            return True
    return False


def describe_error(error: BaseException) -> Error:
    return {"type": type(error).__name__, "message": _message(error), "echo": _is_echo(error)}


def farewell(learned: list[str]) -> Farewell:
    return {
        "time": clock(),
        "counts": collective_counts(),
        "imported": imported.packages(),
        "shims": shims_in_force(),
        "learned": learned,
    }
