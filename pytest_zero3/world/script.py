"""The child that runs a user's script as ``__main__``, adapted to this world."""

from __future__ import annotations

import atexit
import os
import runpy
import sys
import traceback

from pytest_zero3 import adapt
from pytest_zero3.adapt.plan import Plan
from pytest_zero3.world.facts import describe_error, describe_process
from pytest_zero3.world.heartbeat import Heartbeat, collective_counts
from pytest_zero3.world.relay import adopt


def main() -> None:
    host, setup, job = adopt()
    adapt.install(Plan(**job["plan"]), setup["device"], host.send)
    os.chdir(job["cwd"])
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
        host.send(
            "raised",
            error=describe_error(error) | {"kinds": [c.__name__ for c in type(error).mro()]},
        )
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        shown = traceback.TracebackException(type(error), error, frames)
        shown.stack[:] = [f for f in shown.stack if not f.filename.startswith(adapt.__path__[0])]
        print(*shown.format(), sep="", end="", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
