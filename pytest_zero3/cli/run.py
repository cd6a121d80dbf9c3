"""``zero3 run``: run a bug report's script as it was posted, and check what it saved."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import shutil
import tempfile
from pathlib import Path

from pytest_zero3 import libraries
from pytest_zero3.cli import script_options
from pytest_zero3.errors import Zero3Error
from pytest_zero3.repro import render, stack, world
from pytest_zero3.repro.options import Options
from pytest_zero3.stacks.console import Console, check_outputs, interrupt_on_terminate, write_output
from pytest_zero3.stacks.environment import Environment
from pytest_zero3.stacks.secrets import read_sources
from pytest_zero3.world import devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGS...]"
    parser.allow_abbrev = False  # or a script's own --zero would be an ambiguous one of ours
    parser.epilog = (
        "The script runs with your rights. "
        "Exit 0: sound. 1: a fault. 2: it could not be run, or saved nothing."
    )
    add = parser.add_argument
    add(
        "script",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS...]",
        help="all that follows its name is the script's own; {tmp} there is an empty folder",
    )
    add("--report", type=Path, metavar="FILE", help="write Markdown to paste into an issue")
    add("-v", "--verbose", action="store_true", help="show every rank's output, not just rank 0's")
    add("-q", "--quiet", action="store_true", help="show no rank's output")
    script_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    argv = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not argv:
        raise Zero3Error("name a script, as in: zero3 run --tiny --config ds.json train.py")
    if not (script := Path(argv[0])).is_file():
        raise Zero3Error(f"{script}: no such file; give the Python script, without its launcher")
    options = script_options.options(args)
    stages, sizes = script_options.stages(args), script_options.sizes(args, options)
    timeout = script_options.timeout(args) or float("inf")
    check_outputs([args.report], [*argv, args.versions, args.stack, *options.config.sources])
    gpus = [] if args.zero_device == "cpu" else devices.find_gpus()
    device_of = {
        size: devices.choose_device(args.zero_device or "auto", size, gpus) for size in sizes
    }
    console, notes, runs = Console(), [], []
    console.subject = "versions"

    def say(text: str) -> None:
        notes.append(text)
        console.say(text)

    if not args.zero_world_size and (asked := options.config.processes or 0) > sizes[0]:
        say(f"{sizes[0]} ranks in place of the config's {asked}; --zero-world-size chooses")
    with contextlib.ExitStack() as held:
        held.enter_context(interrupt_on_terminate())
        environment = None
        if args.stack or args.versions or args.overrides:
            environment = held.enter_context(
                stack.built(args.stack, args.versions, args.overrides, script, say, console.status)
            )
        else:
            libraries.require("a world", "torch", "deepspeed")
        shapes = list(itertools.product(stages or [None], sizes))
        for stage, size in shapes:
            console.say(f"running {script}{f' at stage {stage}' * bool(stages)} on {size} rank(s)")
            streamed = range(0 if args.quiet else size if args.verbose else 1)
            runs.append(
                _run_once(
                    options, argv, environment, stage, size, device_of[size], timeout, streamed
                )
            )
            if len(shapes) > 1:
                runs[-1].set_aside()
            runs[-1].verdict()  # now, before the next run can write over a file
        versions = environment.versions if environment else libraries.installed()
    words = script_options.words(script_options.typed(args))
    story = render.Story(
        words=["zero3", "run", *words, *argv],
        versions={name: versions[name] for name in libraries.LIBRARIES if name in versions},
        notes=notes,
        runs=runs,
    )
    print(f"\n{render.to_text(story)}", end="")
    if args.report:
        write_output(
            args.report, render.to_markdown(story, read_sources([*argv, *options.config.sources]))
        )
    statuses = {each.verdict()[0] for each in runs}
    return 1 if "fault" in statuses else 2 if "no verdict" in statuses else 0


def _run_once(
    options: Options,
    argv: list[str],
    environment: Environment | None,
    stage: int | None,
    size: int,
    device: str,
    timeout: float,
    streamed: range,
) -> world.Run:
    folder = Path(tempfile.mkdtemp(prefix="zero3-run-"))
    job = options.job(argv, Path.cwd(), stage, folder, environment)
    try:
        return world.run(job, size, device, timeout, streamed, Path(job["plan"]["scratch"]))
    finally:
        shutil.rmtree(job["plan"]["scratch"], ignore_errors=True)
        with contextlib.suppress(OSError):  # What the script left in {tmp} stays.
            Path(job["tmp"]).rmdir()
            folder.rmdir()
