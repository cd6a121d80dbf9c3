"""The child that runs a user's script as ``__main__``, adapted to this world."""

from __future__ import annotations

import atexit
import os
import re
import runpy
import sys
import traceback
from pathlib import Path

from pytest_zero3 import adapt
from pytest_zero3.adapt.plan import Plan
from pytest_zero3.errors import Zero3Error
from pytest_zero3.frames import PACKAGE
from pytest_zero3.world.facts import describe_error, describe_process
from pytest_zero3.world.heartbeat import Heartbeat, collective_counts
from pytest_zero3.world.relay import adopt


def _is_ours(error: Exception) -> bool:
    """Whether our own code raised it, and not the function that a patch of ours was calling."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    passes_on = re.search(r"\b(wrapped|original|func|native)\b", last.line or "")
    is_verdict = isinstance(error, AssertionError)  # as of a script that checks its own saves
    return Path(last.filename).resolve().is_relative_to(PACKAGE) and not (passes_on or is_verdict)


def main() -> None:
    host, setup, job = adopt()
    os.chdir(job["cwd"])
    adapt.install(Plan(**job["plan"]), setup["device"], host.send)
    sys.argv = job["argv"]
    script = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    heartbeat = Heartbeat(host)
    pid = os.getpid()

    def sign_off() -> None:
        if os.getpid() == pid:
            heartbeat.end()
            host.send("leaving", counts=collective_counts(), **describe_process())

    atexit.register(sign_off)
    host.send("began")
    heartbeat.start()
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        kinds = [each.__name__ for each in type(error).mro()]
        host.send("raised", error=describe_error(error) | {"kinds": kinds, "ours": _is_ours(error)})
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        shown = traceback.TracebackException(type(error), error, frames)
        if isinstance(error, Zero3Error) or not _is_ours(error):
            shown.stack[:] = [
                f for f in shown.stack if not f.filename.startswith(adapt.__path__[0])
            ]
        print(*shown.format(), sep="", end="", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
