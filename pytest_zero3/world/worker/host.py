"""A host: the process that torchrun starts for a rank. It runs each job in a child.

A warm host collects the tests and forks. A cold host, or one that runs a script, starts a new
interpreter instead. Either way the host outlives the child, to say how it ended.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module

from pytest_zero3.world.processes import die_with_parent
from pytest_zero3.world.wire import ADDRESS_VARIABLE, Channel
from pytest_zero3.world.worker.relay import Relay, next_order


def main() -> None:
    die_with_parent()
    # Standard input is torchrun's tie to the controller, which is not for tests to read.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    controller = Channel.connect(os.environ.pop(ADDRESS_VARIABLE), int(os.environ["RANK"]))
    if not (setup := controller.receive()) or setup["kind"] != "setup":
        return
    if setup["warm"]:
        import_module(setup["entry"]).serve_warm(controller, setup)
        return
    while order := next_order(controller):
        python = sys.executable
        if order["kind"] == "script":
            python = order["python"] or python
            if order["prepare"] and (text := import_module(order["prepare"]).prepare(order)):
                controller.send({"kind": "event", "event": {"kind": "adapted", "text": text}})
        relay = Relay(controller)
        relay.serve(relay.spawn([python, "-u", "-m", setup["entry"]], setup, order))


if __name__ == "__main__":
    main()
