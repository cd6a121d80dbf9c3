"""``zero3 matrix``: run tests on several stacks of library versions."""

from __future__ import annotations

import argparse
import sys

from pytest_zero3.stacks import files
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.environment import Builder
from pytest_zero3.stacks.runner import run_pytest
from pytest_zero3.stacks.spec import parse_overrides

TAKES_REST = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?")
    parser.add_argument("--stack", action="append", default=[])
    parser.add_argument("--with", dest="overrides", action="append", default=[])
    parser.add_argument("--build-only", action="store_true")


def run(args: argparse.Namespace) -> int:
    status = 0
    with Cache() as cache:
        builder = Builder(cache, lambda text: print(text, file=sys.stderr))
        for stack in files.choose(args.file, args.stack):
            environment = builder.build(stack, parse_overrides(args.overrides))
            if args.build_only:
                print(environment.python)
                continue
            done = run_pytest(environment, args.rest, echo=True)
            status = max(status, 2 if done.problem() else done.status)
    return status
