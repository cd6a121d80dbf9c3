"""What a child tells the controller about an exception, and about itself."""

from __future__ import annotations

import re
import sys

from pytest_zero3.frameworks import shims
from pytest_zero3.world.wire import Message

# How gloo, NCCL and the store say that another rank has gone.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Socket closed|Socket unexpectedly)"
    r"|remote process exit|NCCL communicator was aborted|ncclRemoteError",
    re.DOTALL,
)
_MAX_MESSAGE = 20_000


def describe_error(error: BaseException) -> Message:
    try:
        message = str(error)[:_MAX_MESSAGE]
    except Exception:
        message = "<unprintable>"
    echo = isinstance(error, RuntimeError) and bool(_PEER_GONE.search(message))
    return {"type": type(error).__name__, "message": message, "echo": echo}


def describe_process() -> Message:
    imported = {}
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("__") or name in sys.stdlib_module_names:
            continue
        # Not getattr, which would wake lazy modules.
        fields = getattr(module, "__dict__", {})
        if isinstance(path := fields.get("__file__"), str):
            version = fields.get("__version__") or fields.get("_objects", {}).get("__version__")
            imported[name] = {"version": str(version) if version else None, "path": path}
    return {"imported": imported, "shims": shims.in_force()}
