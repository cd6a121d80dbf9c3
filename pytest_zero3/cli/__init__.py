"""The ``zero3`` command. Exit 0: sound. 1: a fault found. 2: misuse, or no verdict.

Each subcommand is a module here with ``add_arguments(parser)`` and ``run(args) -> int``. Only the
one asked for is imported. What follows ``--`` is in ``args.rest`` for a module that sets
``TAKES_REST``.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from pytest_zero3 import __version__
from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.status import Status

COMMANDS = {
    "check": "say whether saved checkpoints are whole, and why not",
    "rescue": "write a loadable model or adapter from DeepSpeed's rank files",
    "matrix": "run tests on several stacks of library versions",
    "run": "run a bug report's script, without GPUs if need be, and check what it saved",
    "bisect": "find the release or commit that broke, or fixed, a test",
}


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="zero3", epilog="Exit 0: sound. 1: a fault found. 2: misuse, or no verdict."
    )
    parser.add_argument("--version", action="version", version=f"pytest-zero3 {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] != [name]:
            continue
        module = import_module(f"{__name__}.{name}")
        module.add_arguments(subparser)
        rest: list[str] = []
        if getattr(module, "TAKES_REST", False) and "--" in argv:
            split = argv.index("--")
            argv, rest = argv[:split], argv[split + 1 :]
        subparser.set_defaults(run=module.run, rest=rest)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A key or a path may not fit its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        return int(args.run(args))
    except Zero3Error as error:
        print(f"zero3: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("zero3: interrupted", file=sys.stderr)
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        print(
            f"zero3: this needs {error.name}, which is not installed; install it", file=sys.stderr
        )
    except Exception:  # Python's own status would be 1, which here means a fault in the weights.
        traceback.print_exc()
        print("zero3: no verdict, as zero3 itself crashed; please report this", file=sys.stderr)
    return int(Status.NO_VERDICT)
