"""The child that runs a user's script as ``__main__``, adapted to this world."""

from __future__ import annotations

import atexit
import os
import runpy
import sys
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from pytest_zero3.patching import apply, shims
from pytest_zero3.patching.registry import Patch
from pytest_zero3.script import checkouts
from pytest_zero3.script.command import project_roots
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import (
    absent,
    accelerate,
    arguments,
    axolotl,
    backports,
    calls,
    choices,
    data,
    data_files,
    deepspeed,
    diffusers,
    dumps,
    folders,
    gathered,
    gradients,
    hub,
    hub_files,
    journal,
    liger,
    lightning,
    llamafactory,
    llmtuner,
    metrics,
    observe,
    optimizers,
    own_datasets,
    own_metadata,
    peft,
    persistence,
    raising,
    resizes,
    restores,
    resuming,
    shards,
    sizes,
    slices,
    stand_ins,
    swift,
    torch,
    transformers,
    twins,
    unheeded,
    weight_files,
    writes,
)
from pytest_zero3.script.rank.live import Models
from pytest_zero3.script.safety.ledger import Ledger
from pytest_zero3.world.worker.facts import farewell
from pytest_zero3.world.worker.heartbeat import Heartbeat
from pytest_zero3.world.worker.relay import adopt


def install(plan: Plan, device: str) -> None:
    """Attach every patch that this run needs."""
    if plan.later_sources:
        backports.install(plan)
    ledger = Ledger(plan.scratch)
    apply.on_applied.append(_announce_shim)
    apply.on_missing.append(ledger.refuse)
    shims.install(device)
    shims.allow_torchvision()
    if plan.has_lenient_scheduler:
        apply.switch_off([shims.EMPTY_GROUP])
    elif plan.torch is None:
        shims.on_empty_group.append(lambda: journal.mark(shims.EMPTY_GROUP))
    elif Version(plan.torch).base_version in SpecifierSet(shims.STRICT_TORCH):
        apply.switch_off([shims.EMPTY_GROUP])
    arguments.install(plan, device)
    slices.install()  # Inside the next, which gives it the config as a dict.
    for library in (torch, deepspeed, accelerate, transformers, lightning):
        library.install(plan, device)
    if device == "cpu":
        optimizers.install()
        liger.install()
    if plan.tiny:
        hub.install(ledger)
        # Order matters on one target: a stand-in's name must be replaced before a twin is made.
        twins.install(plan)
        stand_ins.install(plan)
        hub_files.install(plan)
        weight_files.install()
        diffusers.install(plan)
        peft.install(plan)
        resuming.install(plan)
        persistence.install(plan)
        shards.install()
        data.install(plan)
        data_files.install(plan)
        own_datasets.install()
        folders.install(plan)
        absent.install()
        metrics.install()
        calls.install(plan)
        choices.install(plan)
        llmtuner.install(plan)
        gradients.install()
        unheeded.install()
        gathered.install()
    llamafactory.install(plan)
    axolotl.install(plan, device)
    restores.install(plan, models := Models(plan))
    resizes.install()
    # Last, so that it sees what the script gets, and not the loads that check a twin.
    observe.install(models)
    writes.install(plan, models)
    dumps.install()
    if plan.tiny:  # Around any other patch of a size, as it must see the line that asks.
        sizes.install(plan)


def _announce_shim(patch: Patch) -> None:
    if patch.is_shim and not apply.is_switched_off(patch.name):
        journal.tell({"kind": "shim", "name": patch.name})


def _run(plan: Plan) -> None:
    name, *args = swift.adapt(plan) if plan.tiny and swift.is_started_by(plan) else plan.argv
    is_factory = plan.program == "llamafactory-cli" or checkouts.is_entry(name)
    if plan.tiny and not (swift.is_started_by(plan) or is_factory):
        args = data_files.with_stand_ins(plan, args)
    if plan.program == "deepspeed":
        arguments.act_as_deepspeed()
    sys.argv = [
        name,
        *([f"--local_rank={os.environ['LOCAL_RANK']}"] if plan.passes_rank else []),
        *args,
    ]
    sys.path += map(str, project_roots(Path(plan.cwd), Path(name)))
    own_metadata.add(plan)
    if plan.is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(name))
        runpy.run_path(os.path.abspath(name), run_name="__main__")


def main() -> None:
    host, setup, order = adopt()
    assert order["kind"] == "script"
    plan = Plan.load(order["plan"])
    os.chdir(os.path.join(plan.cwd, plan.folder))
    journal.begin(host, plan.argv[0] if plan.is_module else None)
    install(plan, setup["device"])
    heartbeat = Heartbeat(host)
    pid = os.getpid()

    def sign_off() -> None:
        if os.getpid() == pid:  # and not in a process that the script forked
            heartbeat.end()
            host.send({"kind": "leaving", "farewell": farewell([])})

    atexit.register(sign_off)
    host.send({"kind": "began", "parameters": None})
    heartbeat.start()
    try:
        _run(plan)
    except SystemExit as leaving:
        # Hydra, and some scripts, print an exception and exit in its handler.
        if leaving.code == 1 and isinstance(leaving.__context__, Exception):
            host.send(raising.raised(leaving.__context__))
        raise
    except Exception as error:
        host.send(raising.raised(error))
        raising.print_traceback(error, __file__)
        sys.exit(1)


if __name__ == "__main__":
    main()
