"""``zero3 run``: run a bug report's script as it was posted, and check what it saved."""

from __future__ import annotations

import argparse
import contextlib
import itertools
from pathlib import Path
from typing import Literal

from pytest_zero3 import libraries
from pytest_zero3.cli import script_options
from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.console import Console, check_outputs, interrupt_on_terminate, write_output
from pytest_zero3.output.secrets import read_sources
from pytest_zero3.output.status import overall
from pytest_zero3.script import render, stack
from pytest_zero3.script.run import Script, own_launcher, run_script
from pytest_zero3.world.rank_output import RankOutput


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
    settings = script_options.read_settings(
        {"--zero-device": args.zero_device, "--zero-timeout": script_options.timeout(args)}
    )
    check_outputs([args.report], [*argv, args.versions, args.stack, *options.config.sources])
    console, notes, runs = Console(), [], []
    console.subject = "versions"

    def say(text: str) -> None:
        notes.append(text)
        console.say(text)

    if not args.zero_world_size and (asked := options.config.processes or 0) > sizes[0]:
        say(f"{sizes[0]} ranks in place of the config's {asked}; --zero-world-size chooses")
    with contextlib.ExitStack() as held:
        held.enter_context(interrupt_on_terminate())
        launcher = held.enter_context(own_launcher(settings, keeps_tmp=True))
        for size in sizes:  # Too few GPUs are refused before anything is built.
            launcher.device(size)
        environment = None
        if args.stack or args.versions or args.overrides:
            environment = held.enter_context(
                stack.built(args.stack, args.versions, args.overrides, script, say, console.status)
            )
        shapes = list(itertools.product(stages or [None], sizes))
        outputs: Literal["rename", "keep"] = "rename" if len(shapes) > 1 else "keep"
        subject = Script(argv, Path.cwd(), options, environment, outputs=outputs)
        for stage, size in shapes:
            console.say(
                f"running {script}{f' at stage {stage}' if stages else ''} on {size} rank(s)"
            )
            output = RankOutput(streamed=range(0 if args.quiet else size if args.verbose else 1))
            runs.append(run_script(launcher, subject, stage, size, settings.timeout, output))
        versions = environment.versions if environment else libraries.installed()
    words = script_options.words(script_options.typed(args))
    summary = render.RunSummary(
        words=["zero3", "run", *words, *argv],
        versions={name: versions[name] for name in libraries.LIBRARIES if name in versions},
        notes=notes,
        runs=runs,
    )
    print(f"\n{render.to_text(summary)}", end="")
    if args.report:
        write_output(
            args.report, render.to_markdown(summary, read_sources([*argv, *options.config.sources]))
        )
    return overall(each.verdict.status for each in runs)
