"""``zero3 check``: say whether saved checkpoints are whole, and why not."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.console import Console
from pytest_zero3.output.status import Status
from pytest_zero3.output.text import plural, printable
from pytest_zero3.weights.checker import Checker, CheckResult
from pytest_zero3.weights.checks.values import Tolerance
from pytest_zero3.weights.findings import has_error
from pytest_zero3.weights.names import grouped
from pytest_zero3.weights.references import Reference
from pytest_zero3.weights.render import render

JSON_VERSION = 1
_EXIT = {"sound": Status.SOUND, "broken": Status.FAULT, "unknown": Status.NO_VERDICT}
_LISTED = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a weights file, or any folder above some")
    add("--reference", metavar="PATH", help="weights whose keys, shapes and values must be matched")
    add("--values", action="store_true", help="also look for NaN, infinity and idle adapters")
    add("--rtol", type=float, default=0.0, help="relative tolerance for --reference (default: 0)")
    add("--atol", type=float, default=0.0, help="absolute tolerance for --reference (default: 0)")
    add("--json", action="store_true", help="print every finding in full, as JSON")


def run(args: argparse.Namespace) -> int:
    tolerance = Tolerance(args.rtol, args.atol)
    if args.reference is None and (args.rtol or args.atol):
        raise Zero3Error("a tolerance applies to a comparison; add --reference PATH")
    reference = None if args.reference is None else Reference.of(args.reference)
    console = Console()
    console.subject = "checking"
    checker = Checker(reference, tolerance, args.values, lambda keys: console.track(keys, "tensor"))
    results: list[CheckResult] = []
    for path in dict.fromkeys(args.paths):
        try:
            for result in console.track(checker.results(path), "checkpoint"):
                results.append(result)
        except Zero3Error as error:
            results.append(CheckResult(Path(path), error=error))

    for problem in dict.fromkeys(str(each.error) for each in results if each.error):
        print(f"zero3: {problem}", file=sys.stderr)
    verdict = max(map(_verdict, results), key=_EXIT.__getitem__)
    if args.json:
        checkpoints = [_as_json(each) for each in results]
        report = {
            "format": "pytest-zero3-check",
            "version": JSON_VERSION,
            "verdict": verdict,
            "checkpoints": checkpoints,
        }
        print(json.dumps(report, indent=2))
    elif judged := [each for each in results if not each.error]:
        print(_as_text(judged, args.values))
    return _EXIT[verdict]


def _verdict(result: CheckResult) -> str:
    return "unknown" if result.error else "broken" if has_error(result.findings) else "sound"


def _as_json(result: CheckResult) -> dict[str, object]:
    return {
        "path": str(result.path),
        "verdict": _verdict(result),
        "format": result.format,
        "tensors": result.tensors,
        "compared": result.compared,
        "findings": [asdict(each) for each in result.findings],
        "error": result.error and str(result.error),
    }


def _as_text(results: list[CheckResult], scanned: bool) -> str:
    findings = [each for result in results for each in result.findings]
    alike: dict[tuple[str, str], list[str]] = {}
    for each in sorted(results, key=lambda result: _verdict(result) == "sound"):
        depth = "compared" if each.compared else "values read" if scanned else "shapes only"
        about = (
            f" ({each.format}, {plural(each.tensors, 'tensor')}, {depth})" if each.tensors else ""
        )
        alike.setdefault((_verdict(each), about), []).append(str(each.path))
    rows = [
        printable(f"{verdict:<6} {paths}{about}")
        for (verdict, about), group in alike.items()
        for paths in grouped(group)
    ]
    if len(results) > 1:
        counts = Counter(map(_verdict, results))
        rows[_LISTED:] = ["..."] if len(rows) > _LISTED else []
        rows.append(", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
    return "\n".join([render(findings), "", *rows] if findings else rows)
