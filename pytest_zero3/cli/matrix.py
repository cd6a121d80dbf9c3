"""``zero3 matrix``: run tests on several stacks of library versions."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_zero3.change import render as change_render
from pytest_zero3.change.sides import Change, Judge
from pytest_zero3.cli.options import add_with_option
from pytest_zero3.errors import Zero3Error
from pytest_zero3.matrix import markdown, page, picture, results, terminal
from pytest_zero3.matrix import run as matrix
from pytest_zero3.output.console import Console, check_outputs, interrupt_on_terminate, write_output
from pytest_zero3.output.status import Status, overall
from pytest_zero3.output.table import columns
from pytest_zero3.output.text import plain, plural
from pytest_zero3.stacks import arguments, environment, files, runner
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.spec import BuildError, Override, Stack, parse_overrides

TAKES_REST = True
_OUTPUTS = {
    "json": (results.to_json, "the results, which --from reads"),
    "markdown": (markdown.render, "the grid for a GitHub step summary"),
    "html": (page.render, "one page where each cell opens its failure"),
    "svg": (picture.render, "a picture of the grid"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [FILE] [--stack NAME]... [--with REQUIREMENT]... [--against REV] [-- PYTEST_ARGS]"
    )
    parser.epilog = (
        "The shipped suite runs unless PYTEST_ARGS has a path. "
        "Exit 0: all as expected. 1: a test failed. 2: no verdict."
    )
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="a matrix file, or a shipped one like sweep-peft")
    add(
        "--stack",
        action="append",
        default=[],
        metavar="NAME",
        help="a stack to run (default: all in FILE, or every dated shipped stack)",
    )
    add_with_option(add)
    add(
        "--against",
        metavar="REV",
        help="judge the checkout in --with against its merge base with REV",
    )
    add("-v", "--verbose", action="store_true", help="show pytest's output and build logs")
    outputs = parser.add_argument_group("files to write")
    for name, (_, meaning) in _OUTPUTS.items():
        outputs.add_argument(f"--{name}", type=Path, metavar="FILE", help=meaning)
    instead = parser.add_argument_group("instead of running tests")
    add = instead.add_mutually_exclusive_group().add_argument
    add("--build-only", action="store_true", help="build the stacks and print each one's python")
    add(
        "--from",
        dest="saved",
        nargs="+",
        action="extend",
        type=Path,
        metavar="JSON",
        help="merge saved results, and show or write them again",
    )
    add("--list", action="store_true", help="list the stacks and their pins")
    add("--list-cache", action="store_true", help="list the cached environments")
    add("--clean-cache", action="store_true", help="remove the cached environments")


def run(args: argparse.Namespace) -> int:
    _check(args)
    if args.saved:
        return _show(args, _select(args))
    if args.list:
        return _list(args)
    if args.clean_cache:
        cache = Cache()
        count = cache.clean()
        print(f"Removed {plural(count, 'environment')} from {cache.folder}")
        return 0
    if args.list_cache:
        with Cache() as cache:
            for root, label, used in environment.cached(cache):
                print(f"{used:%Y-%m-%d %H:%M}  {root}  {plain(label)}")
        return 0
    stacks, overrides = files.choose(args.file, args.stack), parse_overrides(args.overrides)
    runner.check_arguments(args.rest)
    console = Console()
    with Cache() as cache, interrupt_on_terminate():
        builder = environment.Builder(cache, console.status)
        action = _build if args.build_only else _test if args.against is None else _judge
        return action(args, builder, stacks, overrides, console)


def _check(args: argparse.Namespace) -> None:
    """Refuse what would be ignored, as ``--clean-cache --stack X`` would remove more than X."""
    outputs = {f"--{name}": getattr(args, name) for name in _OUTPUTS}
    given = {"FILE": args.file, "--stack": args.stack, "--with": args.overrides, **outputs}
    given |= {"pytest arguments": args.rest, "--against": args.against}
    for mode, chosen, allowed in [
        ("--from", args.saved, {"--stack", *outputs}),
        ("--list", args.list, {"FILE", "--stack"}),
        ("--list-cache", args.list_cache, set()),
        ("--clean-cache", args.clean_cache, set()),
        ("--build-only", args.build_only, given.keys() - {*outputs, "--against"}),
    ]:
        if chosen and (extra := [n for n, value in given.items() if value and n not in allowed]):
            raise Zero3Error(f"{mode} takes no {extra[0]}; leave one of them out")
    check_outputs(outputs.values(), [args.file, *args.stack, *arguments.parse(args.rest).files()])


def _test(
    args: argparse.Namespace,
    builder: environment.Builder,
    stacks: list[Stack],
    overrides: Sequence[Override],
    console: Console,
) -> int:
    found = [matrix.pending(stack, overrides, args.rest) for stack in stacks]
    for number, stack in enumerate(stacks):
        console.subject = f"[{number + 1}/{len(stacks)}] {found[number].label}"
        result = matrix.run_stack(builder, stack, overrides, args.rest, console, args.verbose)
        found[number] = result
        if args.verbose and result.status == "not-built" and result.log:
            console.say(result.log)
        took = f" in {result.seconds:.0f} s" if result.finished else ""
        console.say(f"{console.subject}: {result.summary()}{took}")
        # After every stack, so that an interrupt loses only the one under way.
        if number + 1 < len(stacks):
            _write(args, found)
    console.say("")
    return _show(args, found)


def _judge(
    args: argparse.Namespace,
    builder: environment.Builder,
    stacks: list[Stack],
    overrides: Sequence[Override],
    console: Console,
) -> int:
    change = Change.find(overrides, args.against, builder.cache)
    judge = Judge(change, builder, args.rest, console, args.verbose)
    judged = [judge.judge(stack) for stack in stacks]
    verdicts, runs = [each for each, _ in judged], [run for _, pair in judged for run in pair]
    status = overall(each.status for each in verdicts)
    console.clear()
    print(change_render.to_text(verdicts), end="")
    if args.json:
        changes = [change_render.to_json(each) for each in verdicts]
        write_output(args.json, results.to_json(runs, exit_status=status, changes=changes))
    if args.markdown:
        grid = f"\n## All outcomes\n\n{markdown.render(runs)}" if runs else ""
        write_output(args.markdown, change_render.to_markdown(verdicts) + grid)
    for name in ("html", "svg"):
        if runs and (path := getattr(args, name)):
            write_output(path, _OUTPUTS[name][0](runs))
    return status


def _build(
    args: argparse.Namespace,
    builder: environment.Builder,
    stacks: list[Stack],
    overrides: Sequence[Override],
    console: Console,
) -> int:
    status = Status.SOUND
    for stack in stacks:
        console.subject = stack.name
        try:
            built = builder.build(stack, overrides)
        except BuildError as error:
            console.say(f"{error.log if args.verbose else ''}zero3: {error}")
            status = Status.NO_VERDICT
            continue
        for note in built.notes():
            console.say(f"{stack.name}: {note}")
        console.clear()
        print(built.python, flush=True)
    return status


def _select(args: argparse.Namespace) -> list[results.StackResult]:
    found = results.merge(result for path in args.saved for result in results.load(path))
    names = list(dict.fromkeys(result.name for result in found))
    for name in args.stack:
        if name not in names:
            raise Zero3Error(f"the results have no stack {name!r}; choose from {', '.join(names)}")
    if not args.stack:
        return found
    return [result for name in dict.fromkeys(args.stack) for result in found if result.name == name]


def _write(args: argparse.Namespace, found: list[results.StackResult]) -> None:
    for name, (render, _) in _OUTPUTS.items():
        if path := getattr(args, name):
            write_output(path, render(found))


def _show(args: argparse.Namespace, found: list[results.StackResult]) -> int:
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    try:
        _write(args, found)
    finally:
        print(terminal.render(found, shutil.get_terminal_size((120, 24)).columns, color), end="")
    return results.exit_status(found)


def _list(args: argparse.Namespace) -> int:
    everything = not (args.file or args.stack)
    stacks = files.choose(args.file, list(files.shipped_files()) if everything else args.stack)
    rows = []
    for stack in stacks:
        pins = " ".join(str(pin.requirement) for pin in stack.pins)
        rows.append([plain(stack.name), str(stack.date or "no date"), plain(pins)])
    print(*columns(rows), sep="\n")
    return 0
