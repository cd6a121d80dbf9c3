"""A host: the process that torchrun starts for a rank. It runs each job in a child.

A warm host collects the tests and forks. A cold host, or one that runs a script, starts a new
interpreter instead. Either way the host survives the child, to say how it ended.
"""

from __future__ import annotations

import os
import sys

from pytest_zero3.world.processes import die_with_parent
from pytest_zero3.world.relay import Relay, next_job
from pytest_zero3.world.wire import ADDRESS_VARIABLE, Channel, Message


def _confine(controller: Channel, job: Message) -> None:
    from pytest_zero3.adapt import confine

    os.environ.update({k: v for k, v in job["env"].items() if not k.startswith("PYTHON")})
    if reason := confine.install(job["plan"]["scratch"], job["cwd"]):
        text = f"other programs and native code are not kept from changing files, as {reason}"
        controller.send("event", event="adapted", text=text)


def main() -> None:
    die_with_parent()
    # Standard input is torchrun's tie to the controller, which is not for tests to read.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    controller = Channel.connect(os.environ.pop(ADDRESS_VARIABLE), int(os.environ["RANK"]))
    if not (setup := controller.receive()):
        return
    if setup["launch"] == "warm":
        from pytest_zero3.world.collector import serve_warm

        serve_warm(controller, setup)
        return
    while job := next_job(controller):
        if job.get("plan", {}).get("tiny"):
            _confine(controller, job)
        relay = Relay(controller)
        python = job.get("python") or sys.executable
        command = [python, "-u", "-m", f"pytest_zero3.world.{setup['child']}"]
        relay.serve(relay.spawn(command, setup, job))


if __name__ == "__main__":
    main()
