"""``zero3 rescue``: write a folder that loads as it is, from rank files or a misnamed export."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.console import Console, interrupt_on_terminate
from pytest_zero3.output.status import Status
from pytest_zero3.output.text import plural, printable
from pytest_zero3.weights import WeightsError
from pytest_zero3.weights.base_config import given_config
from pytest_zero3.weights.references import as_path
from pytest_zero3.weights.rescue.draft import in_bytes
from pytest_zero3.weights.rescue.steps import Request, Rescued, rescue
from pytest_zero3.weights.rescue.writing import size_of

_DTYPES = {
    **{name: name for name in ("float32", "bfloat16", "float16")},
    **{"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"},
}


def _dtype(text: str) -> str:
    if not (name := _DTYPES.get(text.lower().removeprefix("torch."))):
        raise argparse.ArgumentTypeError("give float32, bfloat16 or float16")
    return name


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmg])(i?))?b?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError("give a size such as 5GB or 500MB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmg".index(match[2] or " "))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a checkpoint, a folder of them, one tag, or a weights file")
    add("-o", "--output", metavar="FOLDER", required=True, help="a new or empty folder")
    add(
        "--config",
        action="append",
        default=[],
        metavar="[NAME=]PATH",
        help="a config.json, an adapter_config.json or their folder; NAME is the adapter's",
    )
    add("--dtype", type=_dtype, help="float32, bfloat16 or float16 (default: as trained)")
    add("--base", metavar="PATH", help="the config.json of an adapter's base model, or its folder")
    add("--prefix", default="", help="take only the keys that start with this, and remove it")
    add("--plain", action="store_true", help="write one state dict, and read no config")
    add("--quick", action="store_true", help="import no model class, and keep the model's keys")
    add("--max-shard-size", type=_size, default="5GB", metavar="SIZE", help="(default: 5GB)")


def run(args: argparse.Namespace) -> int:
    if args.plain and (args.config or args.base):
        raise Zero3Error("--plain reads no config; drop it, or drop --config and --base")
    if not args.output or "\0" in args.output:
        raise Zero3Error("--output is empty; name a new folder")
    request = Request(
        as_path(args.path) or Path(),
        Path(args.output).expanduser(),
        args.config,
        args.dtype,
        args.prefix,
        args.plain,
        args.quick,
        None if args.base is None else given_config(args.base),
        args.max_shard_size,
    )
    console = Console()
    console.subject = "rescuing"

    def progress(stage: str, done: int, total: int) -> None:
        console.now_and_then(lambda: f"{stage}, {in_bytes(done)} of {in_bytes(total)}")

    try:
        with interrupt_on_terminate():
            rescued = rescue(request, progress)
    except WeightsError as error:
        print(error)
        print("zero3: nothing was written", file=sys.stderr)
        return Status.FAULT
    finally:
        console.clear()
    print("\n".join(map(printable, _report(rescued, request.output))))
    return Status.SOUND


def _report(rescued: Rescued, output: Path) -> list[str]:
    plan = rescued.plan
    lines = [f"rescued {plan.what} from {rescued.source}"]
    lines += [f"  config: {path}" for path in rescued.configs]
    for export in plan.exports:
        dtypes = " and ".join(sorted({each.spec.dtype for each in export.entries.values()}))
        size = in_bytes(size_of(export.entries))
        place = output / (export.file.parent if export.config else export.file)
        lines.append(
            f"  wrote:  {place} ({plural(len(export.entries), 'tensor')}, {dtypes}, {size})"
        )
    against = "".join(f", held to {each}" for each in dict.fromkeys(rescued.checked_against))
    lines.append(f"  check:  every value read back{against}")
    lines += [f"  note:   {note}" for note in dict.fromkeys(rescued.notes)]
    return [*lines, f"  load:   {plan.load_with(output)}"]
