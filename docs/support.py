"""Write support.md from the report of a run of the sweeps.

pytest pytest_zero3/suite/sweeps --zero-stage=3 --zero-report=sweeps.json
python docs/support.py sweeps.json
"""

import json
import re
import sys
import textwrap
from collections import Counter
from pathlib import Path

from pytest_zero3.output.text import markdown_table, markdown_text

SECTIONS = {"architecture": "Architectures", "method": "peft methods", "trainer": "trl trainers"}
TEST = re.compile(rf"test_(?P<kind>{'|'.join(SECTIONS)})_(?P<step>\w+)\[(?P<entry>.+)\]")
PASSED = ("passed", "fixed")


def cell(test):
    if test["outcome"] == "known-bug":
        return f"[{test['known_bug']}](known-bugs.md#{test['known_bug']})"
    words = {"passed": "yes", "fixed": "yes", "skipped": "skipped"}
    return words.get(test["outcome"], "**fails, unexplained**")


def names(entries):
    return textwrap.fill(", ".join(entries), 100, break_on_hyphens=False)


def section(title, entries):
    """``entries`` has each entry's test for each step."""
    steps = list(next(iter(entries.values())))
    outcomes = {name: {test["outcome"] for test in row.values()} for name, row in entries.items()}
    failing = [name for name in entries if outcomes[name] - {*PASSED, "skipped"}]
    training = next(step for step in steps if "trains" in step)
    untrained = [name for name, row in entries.items() if row[training]["outcome"] == "skipped"]
    untested = [name for name in untrained if name not in failing]
    working = [name for name in entries if name not in failing + untested]
    parts = [
        f"## {title}",
        f"Of {len(entries)}, {len(working)} work, {len(failing)} fail at some step, and "
        f"{len(untested)} could not be trained even without ZeRO.",
    ]
    if failing:
        header = ["", *(step.replace("_", " ").capitalize() for step in steps)]
        rows = [[f"`{name}`", *map(cell, entries[name].values())] for name in failing]
        parts.append(markdown_table(header, rows))
    parts += ["These pass every step that works without ZeRO:", names(working)]
    for step in steps:
        if skipped := [name for name in working if entries[name][step]["outcome"] == "skipped"]:
            parts.append(
                names([f'Skipped at "{step.replace("_", " ")}": {skipped[0]}', *skipped[1:]])
            )
    if untested:
        reasons = (entries[name][training]["reason"] for name in untested)
        cut = (markdown_text(textwrap.shorten(each.partition("(")[2][:-1], 90)) for each in reasons)
        rows = [[f"`{name}`", reason] for name, reason in zip(untested, cut, strict=True)]
        parts.append(markdown_table(["Not trained", "Error without ZeRO"], rows))
    return parts


def page(report):
    kinds = {kind: {} for kind in SECTIONS}
    tests = [
        (match, test) for test in report["tests"] if (match := TEST.fullmatch(test["scenario"]))
    ]
    tests = [
        (match, test) for match, test in tests if test["stage"] == 3 and "sweeps/" in test["nodeid"]
    ]
    for match, test in tests:
        kinds[match["kind"]].setdefault(match["entry"], {})[match["step"]] = test
    counts = Counter("passed" if t["outcome"] in PASSED else t["outcome"] for _, t in tests)
    versions = ", ".join(f"{name} {version}" for name, version in report["installed"].items())
    devices = " and ".join(report["devices"]).upper()
    summary = (
        f"From [the sweeps](scenarios.md#sweeps) on {devices} with tiny models, under "
        f"{versions}. Of {len(tests):,} tests, {counts['passed']:,} passed, "
        f"{counts['known-bug']} met a known bug, {counts['failed'] + counts['error']} failed "
        f"otherwise, and {counts['skipped']} were skipped because the step fails without ZeRO too."
    )
    parts = [
        "# Does it work under ZeRO-3?",
        "<!-- Written by docs/support.py from the report of a run; run that again instead. -->",
        textwrap.fill(summary, 100, break_on_hyphens=False),
    ]
    for kind, title in SECTIONS.items():
        parts += section(title, kinds[kind]) if kinds[kind] else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    text = page(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
    Path(__file__).with_name("support.md").write_text(text, encoding="utf-8")
