"""``zero3 check``: say whether saved checkpoints are whole, and why not."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.console import Console
from pytest_zero3.output.status import Status
from pytest_zero3.output.text import plural, printable
from pytest_zero3.weights import hub
from pytest_zero3.weights.base_config import given_config
from pytest_zero3.weights.checker import Checker, CheckResult
from pytest_zero3.weights.checks.configs import ConfigCheck
from pytest_zero3.weights.checks.values import Tolerance
from pytest_zero3.weights.findings import has_error
from pytest_zero3.weights.names import grouped
from pytest_zero3.weights.recovery import rescue_command
from pytest_zero3.weights.references import Reference
from pytest_zero3.weights.render import render

JSON_VERSION = 1
_EXIT = {"sound": Status.SOUND, "broken": Status.FAULT, "unknown": Status.NO_VERDICT}
_LISTED = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a weights file, a folder, or org/name on the Hub")
    add("--reference", metavar="PATH", help="weights whose keys, shapes and values must be matched")
    add("--values", action="store_true", help="also look for NaN, lost stretches and idle adapters")
    add("--quick", action="store_true", help="read headers alone, and import no model class")
    add("--strict", action="store_true", help="exit 2 where keys could not be checked")
    add("--base", metavar="PATH", help="the config.json of an adapter's base model, or its folder")
    add("--rtol", type=float, default=0.0, help="relative tolerance for --reference (default: 0)")
    add("--atol", type=float, default=0.0, help="absolute tolerance for --reference (default: 0)")
    add("--json", action="store_true", help="print every finding in full, as JSON")


def run(args: argparse.Namespace) -> int:
    console = Console()
    console.subject = "checking"
    checker = _checker(args, console)
    results: list[CheckResult] = []
    for path in dict.fromkeys(args.paths):
        found = _on_hub(checker, path) if hub.is_hub_name(path) else checker.results(path)
        try:
            for result in console.track(found, "checkpoint"):
                results.append(result.strictly() if args.strict else result)
        except Zero3Error as error:
            results.append(CheckResult(Path(path), error=error))

    for problem in dict.fromkeys(str(each.error) for each in results if each.error):
        print(f"zero3: {problem}", file=sys.stderr)
    verdict = max(map(_verdict, results), key=_EXIT.__getitem__)
    if args.json:
        passed = [{"path": str(path), "reason": why} for path, why in checker.passed_over.items()]
        report = {
            "format": "pytest-zero3-check",
            "version": JSON_VERSION,
            "verdict": verdict,
            "checkpoints": [_as_json(each) for each in results],
            "passed_over": passed,
        }
        print(json.dumps(report, indent=2))
    elif judged := [each for each in results if not each.error]:
        print(_as_text(judged, checker.passed_over, args.values))
    return _EXIT[verdict]


def _checker(args: argparse.Namespace, console: Console) -> Checker:
    tolerance = Tolerance(args.rtol, args.atol)
    if args.reference is None and (args.rtol or args.atol):
        raise Zero3Error("a tolerance applies to a comparison; add --reference PATH")
    for option in ("values", "reference", "base"):
        if args.quick and getattr(args, option):
            raise Zero3Error(f"--quick reads headers alone, and --{option} needs more; drop one")
    return Checker(
        None if args.reference is None else Reference.of(args.reference),
        tolerance,
        args.values,
        lambda keys: console.track(keys, "tensor"),
        ConfigCheck(args.quick, None if args.base is None else given_config(args.base)),
    )


def _on_hub(checker: Checker, name: str) -> Iterator[CheckResult]:
    """Check a local stand-in for the repository, and report it under the repository's name."""
    with hub.mirror(name, values=checker.scan or checker.reference is not None) as folder:

        def named(text: object) -> str:
            return str(text).replace(str(folder), name.rstrip("/"))

        for each in replace(checker, offers_rescue=False).results(folder):
            yield replace(
                each,
                path=Path(named(each.path)),
                findings=[replace(one, path=named(one.path)) for one in each.findings],
                error=each.error and Zero3Error(named(each.error)),
            )
        checker.passed_over = {Path(named(path)): why for path, why in checker.passed_over.items()}


def _verdict(result: CheckResult) -> str:
    return "unknown" if result.error else "broken" if has_error(result.findings) else "sound"


def _as_json(result: CheckResult) -> dict[str, object]:
    against, unchecked = result.coverage
    return {
        "path": str(result.path),
        "verdict": _verdict(result),
        "format": result.format,
        "tensors": result.tensors,
        "compared": result.compared,
        "keys_checked": against is not None and unchecked is None,
        "checked_against": against,
        "unchecked_because": unchecked,
        "findings": [asdict(each) for each in result.findings],
        "error": result.error and str(result.error),
    }


def _about(result: CheckResult, scanned: bool) -> str:
    if not result.tensors:
        return ""
    depth = "compared" if result.compared else "values read" if scanned else "shapes only"
    if (against := result.coverage.against) and not result.compared:
        depth = f"held to {against}, {'values read' if scanned else 'values not read'}"
    return f" ({result.format}, {plural(result.tensors, 'tensor')}, {depth})"


def _as_text(results: list[CheckResult], passed_over: Mapping[Path, str], scanned: bool) -> str:
    findings = [each for result in results for each in result.findings]
    alike: dict[tuple[str, str, str | None], list[str]] = {}
    for each in sorted(results, key=lambda r: (_verdict(r) == "sound", not r.coverage.unchecked)):
        caveat = each.coverage.unchecked if _verdict(each) == "sound" else None
        alike.setdefault((_verdict(each), _about(each, scanned), caveat), []).append(str(each.path))
    entries = [
        [f"{verdict:<6} {paths}{about}", *([f"       keys not checked: {why}"] if why else [])]
        for (verdict, about, why), group in alike.items()
        for paths in grouped(group)
    ]
    entries += [[f"passed over {path}: {why}"] for path, why in passed_over.items()]
    rows = [printable(row) for entry in entries[:_LISTED] for row in entry]
    rows += ["..."] if len(entries) > _LISTED else []
    if len(results) > 1:
        counts = Counter(map(_verdict, results))
        rows.append(", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
        if unchecked := sum(len(group) for (_, _, why), group in alike.items() if why):
            rows[-1] += f" ({unchecked} with keys not checked)"
    return "\n".join([render(findings), "", *rows] if findings else rows + _how_to_load(results))


def _how_to_load(results: list[CheckResult]) -> list[str]:
    """Rank files are sound, but nothing loads them except the run that they came from."""
    if not all(each.path and str(each.format).startswith("deepspeed") for each in results):
        return []
    return [
        "to make a folder that loads:",
        f"  {printable(rescue_command(results[-1].path or Path()))}",
    ]
