"""``zero3 run``: run a bug report as it was posted, and check what it loaded and saved."""

from __future__ import annotations

import argparse
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from pytest_zero3 import libraries
from pytest_zero3.cli import script_options
from pytest_zero3.configs import pasted
from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.console import Console, check_outputs, interrupt_on_terminate, write_output
from pytest_zero3.output.secrets import read_sources
from pytest_zero3.script import (
    invocation,
    late_saves,
    render,
    stack,
    stock,
    tracebacks,
)
from pytest_zero3.script.advice import not_reproduced
from pytest_zero3.script.attempts import Attempt, Attempts, Extent
from pytest_zero3.script.narrowing import conclusion
from pytest_zero3.script.options import STOCK_MODEL, Options
from pytest_zero3.script.resolve import resolve
from pytest_zero3.script.run import Script, own_launcher
from pytest_zero3.script.sequence import run_script
from pytest_zero3.world.launcher import Launcher
from pytest_zero3.world.rank_output import RankOutput

_STOCK_RUNS = {"full": "full fine-tune", "lora": "LoRA"}
_NARROW_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [COMMAND...]"
    parser.allow_abbrev = False  # or a script's own --zero would be an ambiguous one of ours
    parser.epilog = (
        "With --tiny --config and no command, stock fine-tunes are run under that config. "
        "The script runs with your rights. Exit 0: sound. 1: a fault. 2: no verdict."
    )
    add = parser.add_argument
    add(
        "script",
        nargs=argparse.REMAINDER,
        metavar="COMMAND...",
        help="a script or a launcher's command line, as posted; {tmp} there is an empty folder",
    )
    add("--report", type=Path, metavar="FILE", help="write Markdown to paste into an issue")
    add("-v", "--verbose", action="store_true", help="show every rank's output, not just rank 0's")
    add("-q", "--quiet", action="store_true", help="show no rank's output")
    add(
        "--narrow",
        type=int,
        default=_NARROW_SECONDS,
        metavar="SECONDS",
        help="with --tiny, how long to look for the release and the settings that a fault needs "
        f"(default: {_NARROW_SECONDS}; 0: not at all)",
    )
    script_options.add_arguments(parser)


def _for_stock(options: Options) -> Options:
    if not (options.tiny and options.config.name):
        raise Zero3Error(
            "name a script, as in: zero3 run --tiny train.py; "
            "or try a config alone: zero3 run --tiny --config ds.json"
        )
    if options.steps is not None or options.data or len(options.models) > 1:
        raise Zero3Error("a config alone takes one --model at most, and no --steps or --data")
    kind = next(iter(options.models.values()), "llama")
    return replace(options, models={STOCK_MODEL: kind}, checks_itself=True)


def _stock(script: Script) -> list[Script]:
    """They get the variables of the deepspeed launcher, which some settings need."""
    return [
        replace(
            script,
            launch=replace(
                script.launch, argv=[stock.__file__, kind, "{tmp}"], program="deepspeed"
            ),
            label=label,
        )
        for kind, label in _STOCK_RUNS.items()
    ]


def run(args: argparse.Namespace) -> int:
    argv, cwd = args.script[1:] if args.script[:1] == ["--"] else args.script, Path.cwd()
    posted = invocation.parse(argv or [stock.__file__], cwd, tiny=args.tiny)
    options = script_options.options(args)
    options = options if argv else _for_stock(options)
    stages, sizes = script_options.stages(args), script_options.sizes(args)
    settings = script_options.read_settings(
        {"--zero-device": args.zero_device, "--zero-timeout": script_options.timeout(args)}
    )
    inputs = [*posted.typed(), *map(str, options.config.sources), *options.data.values()]
    check_outputs([args.report], [*inputs, args.versions, args.stack])
    report_text = pasted.read(args.versions) if args.versions else ""
    console = Console()
    console.subject = "versions"

    def attempt(launcher: Launcher, overrides: list[str], extent: Extent) -> Attempt:
        notes, runs = [], []

        def say(text: str) -> None:
            notes.append(text)
            console.say(text)

        wishes = args.stack, args.versions, overrides
        with stack.built(*wishes, posted, cwd, say, console.status) as environment:
            found = resolve(posted, options, cwd, environment)
            if not sizes and (found.processes or 0) > found.size:
                say(f"{found.size} ranks in place of {found.processes}; --zero-world-size chooses")
            shapes = list(itertools.product(stages or [None], sizes or [found.size]))
            outputs: Literal["rename", "keep"] = "rename" if len(shapes) > 1 else "keep"
            script = Script(
                found,
                cwd,
                replace(options, steps=extent.steps, width=extent.width),
                environment,
                outputs=outputs,
                has_control=args.tiny,
                is_about_installed=True,
                adds_packages=args.tiny,
            )
            scripts = [script] if argv else _stock(script)
            for (stage, size), each in itertools.product(shapes, scripts):
                name = each.label or Path(found.argv[0]).name
                at_stage = f" at stage {stage}" if stages else ""
                console.say(f"running {name}{at_stage} on {size} rank(s)")
                output = RankOutput(
                    streamed=range(0 if args.quiet else size if args.verbose else 1)
                )
                runs.append(run_script(launcher, each, stage, size, settings.timeout, output))
            versions = environment.versions if environment else libraries.installed()
        used = vars(args) | {"overrides": overrides, **extent._asdict()}
        typed = script_options.typed(argparse.Namespace(**used))
        ran_at = [engine["stage"] for each in runs for engine in each.engines]
        summary = render.RunSummary(
            words=["zero3", "run", *script_options.words(typed), *argv],
            versions={name: versions[name] for name in libraries.LIBRARIES if name in versions},
            notes=notes,
            runs=runs,
            posted=tracebacks.errors(report_text),
            hints=not_reproduced.hints(report_text, posted, versions.get("torch"), ran_at),
            late_save=late_saves.missed_by(runs, posted.python_files(cwd)),
        )
        print(f"\n{render.to_text(summary)}", end="", flush=True)
        return Attempt(summary, versions, environment.chosen if environment else ())

    def report(summary: render.RunSummary) -> None:
        if args.report:
            write_output(args.report, render.to_markdown(summary, read_sources(inputs)))

    with interrupt_on_terminate(), own_launcher(settings, keeps_tmp=True) as launcher:
        for size in sizes:  # Too few GPUs are refused before anything is built.
            launcher.device(size)
        extent = Extent(args.steps, args.width)
        attempts = Attempts(partial(attempt, launcher), args.overrides, extent, console.say)
        if args.tiny:
            attempts.add_what_lacks()
            attempts.fit_the_width()
            attempts.go_through_the_data()
            attempts.reach_late_save()
            attempts.turn_on_liger()
            attempts.try_the_projects_own()
            attempts.try_the_checkout(cwd)
            attempts.try_later_releases(args.versions)
            attempts.try_earlier_releases(args.versions)
            if not args.stack:
                attempts.look_past_known_bugs(args.versions)
        report(summary := attempts.counted.summary)  # Narrowing may be interrupted.
        if attempts.counted is not attempts.last:
            print(f"\n{render.ending(summary)}", end="", flush=True)
        is_posted = bool(summary.shared_error) if summary.posted else None
        faulty = next((each for each in summary.runs if conclusion.is_open(each, is_posted)), None)
        if faulty and not args.tiny:
            console.say("with --tiny, such a fault is narrowed down to a release or a setting")
        elif faulty and args.narrow > 0:
            launch_in = partial(resolve, posted, options, cwd)
            text = conclusion.narrow(launcher, faulty, launch_in, args.narrow, console.say)
            if text:
                report(summary := replace(summary, narrowed=text))
                print(f"\n{render.ending(summary)}", end="", flush=True)
    return attempts.counted.status
