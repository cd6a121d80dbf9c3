"""Turns a posted command into a `Launch`. The launcher's own code says how, in a `dry_run`."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_zero3 import libraries
from pytest_zero3.configs.config_file import ConfigFile
from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import plain
from pytest_zero3.script.command import Command
from pytest_zero3.script.launch import Launch
from pytest_zero3.script.options import Options
from pytest_zero3.stacks.environment import Environment

#: What describes the reporter's machines. A world has its own.
_OF_THE_WORLD = re.compile(
    r"MASTER_(ADDR|PORT)|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|\w+_VISIBLE_DEVICES"
    r"|(NCCL|GLOO)_SOCKET_IFNAME|DS_ACCELERATOR|(OMP|MKL)_NUM_THREADS|ACCELERATE_USE_CPU"
)
#: A dry run uses no device, and tells no project's telemetry.
_DRY = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "DO_NOT_TRACK": "1"}


def resolve(
    posted: Command, options: Options, cwd: Path, environment: Environment | None
) -> Launch:
    """An accelerate config in the options applies whatever the launcher."""
    main = _resolved(posted, options, cwd, environment)

    def others(commands: Sequence[Command]) -> Iterator[Launch]:
        for each in commands:
            is_helper = not each.starts_ranks(cwd)
            try:
                own = replace(options, config=ConfigFile()) if is_helper else options
                found = _resolved(each, own, cwd, environment)
                yield replace(found, is_helper=is_helper)
            except Zero3Error as error:
                main.notes.append(f"a command is passed over: {error}")

    return replace(main, before=[*others(posted.before)], after=[*others(posted.after)])


def _resolved(
    posted: Command, options: Options, cwd: Path, environment: Environment | None
) -> Launch:
    config = options.config
    if posted.package == "llamafactory" and environment and environment.unmet():
        posted = replace(
            posted,
            variables={**posted.variables, "DISABLE_VERSION_CHECK": "1"},
            notes=(*posted.notes, "LLaMA-Factory's check of its libraries' versions is off"),
        )
    variables = (environment.variables() if environment else {}) | posted.variables
    python = str(environment.python) if environment else sys.executable
    launch = Launch(list(posted.words), posted.is_module)
    if posted.launcher:
        launch = _dry_run(list(posted.words), options, cwd / posted.folder, python, variables)
    versions = environment.versions if environment else libraries.installed()
    if config.launch and "accelerate" in versions and not launch.has_deepspeed:
        words = ["accelerate", "launch", "--module", "script"]
        more = _dry_run(words, options, cwd, python, variables | launch.env)
        launch = replace(launch, env=launch.env | more.env)
    devices = posted.variables.get("CUDA_VISIBLE_DEVICES", "").split(",")
    dropped = sorted(filter(_OF_THE_WORLD.fullmatch, posted.variables))
    env = posted.variables | launch.env
    return replace(
        launch,
        env={name: value for name, value in env.items() if not _OF_THE_WORLD.fullmatch(name)},
        processes=launch.processes or config.processes or len([*filter(None, devices)]) or None,
        notes=[
            *posted.notes,
            *launch.notes,
            *(f"{name} is left to this world" for name in dropped),
        ],
        program="deepspeed" if posted.package == "deepspeed" else posted.launcher,
        folder=posted.folder,
    )


def _dry_run(
    words: list[str], options: Options, cwd: Path, python: str, variables: dict[str, str]
) -> Launch:
    with tempfile.TemporaryDirectory(prefix="zero3-launch-") as folder:
        config = options.config.name and os.path.abspath(options.config.name)
        request = {"words": words, "config": config, "tiny": options.tiny}
        (file := Path(folder, "launch.json")).write_text(json.dumps(request))
        done = subprocess.run(
            [python, "-m", "pytest_zero3.script.dry_run", file],
            cwd=cwd,
            env=os.environ | variables | _DRY,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        answer = json.loads(file.read_text())
    if "error" in answer:
        raise Zero3Error(answer["error"])
    if answer == request:
        last = plain(done.stderr.strip() or done.stdout.strip()).splitlines()[-1:]
        raise Zero3Error(f"{words[0]} refuses this command or its config: {''.join(last)}")
    return Launch(**answer)
