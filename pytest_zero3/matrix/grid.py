"""Results arranged as rows of scenarios and columns of stacks and worlds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.matrix.results import StackResult
from pytest_zero3.output.text import first_line

World = tuple[int | None, int | None]


@dataclass(frozen=True)
class Mark:
    """One thing that a cell can say. Each has its own letter, so colour is never the only sign."""

    name: str
    meaning: str
    word: str
    letter: str
    emoji: str
    #: Its look on a terminal, in rich's words. The two colours are for the page and the picture.
    style: str
    ink: str
    fill: str


PASS = Mark("pass", "pass", "pass", "\u2713", "\u2705", "green", "#116329", "#d3f3dc")
KNOWN = Mark("known", "known bug", "known", "K", "\U0001f41e", "yellow", "#5c3d00", "#f8cf5b")
FAIL = Mark("fail", "new failure", "FAIL", "F", "\u274c", "bold red", "#ffffff", "#cf222e")
FIXED = Mark(
    "fixed", "known bug now fixed", "fixed", "+", "\U0001f389", "cyan", "#0a3069", "#b6e3ff"
)
XFAIL = Mark(
    "xfail", "expected failure", "xfail", "x", "\U0001f538", "yellow", "#5c3d00", "#fbeec1"
)
SKIP = Mark("skip", "skipped", "skip", "s", "\u2796", "dim", "#57606a", "#eaeef2")
UNBUILT = Mark(
    "unbuilt", "could not build", "build", "B", "\U0001f6a7", "magenta", "#ffffff", "#8250df"
)
UNKNOWN = Mark("unknown", "no verdict", "?", "?", "\u2753", "magenta", "#3e1f79", "#e3d2ff")
MARKS = (PASS, KNOWN, FAIL, FIXED, XFAIL, SKIP, UNBUILT, UNKNOWN)
_BY_OUTCOME = {
    "passed": PASS,
    "known-bug": KNOWN,
    "failed": FAIL,
    "error": FAIL,
    "fixed": FIXED,
    "xfailed": XFAIL,
    "skipped": SKIP,
}


@dataclass(frozen=True)
class Cell:
    result: StackResult
    #: None where the test was not part of this stack's run.
    mark: Mark | None
    test: dict[str, Any] | None = None

    def headline(self) -> str:
        if not self.test:
            return self.result.problem or ""
        if failure := self.test.get("failure"):
            return first_line(f"{failure['type']}: {failure['message']}")
        return first_line(self.test.get("reason") or "")


@dataclass(frozen=True)
class Row:
    name: str
    #: By stack, then by world.
    cells: list[list[Cell]]

    @property
    def notable(self) -> bool:
        """Whether some stack did more here than pass or skip."""
        return any(c.test and c.mark not in (PASS, SKIP) for group in self.cells for c in group)


class Grid:
    def __init__(self, results: Sequence[StackResult]) -> None:
        self.results = results
        tests = [test for result in results for test in result.tests]
        found = {(test["stage"], test["world_size"]) for test in tests} or {(None, None)}
        self.worlds: list[World] = sorted(found, key=lambda w: (w[0] is None, w[0] or 0, w[1] or 0))
        keys = list(dict.fromkeys(map(_row_key, tests)))
        uses = Counter(scenario for _, scenario in keys)
        by_cell = [
            {(_row_key(test), test["stage"], test["world_size"]): test for test in result.tests}
            for result in results
        ]
        self.rows = [
            Row(
                key[1] if uses[key[1]] <= 1 else "::".join(key),
                [
                    [_cell(result, own.get((key, *world))) for world in self.worlds]
                    for result, own in zip(results, by_cell, strict=True)
                ],
            )
            for key in keys or [("", "(no test ran)")]
        ]

    def world_name(self, world: World) -> str:
        """The stage, and the world size where there are several."""
        stage, size = world
        sizes = {size for _, size in self.worlds if size}
        return "-" if stage is None else f"{stage}x{size}" if len(sizes) > 1 else str(stage)

    def world_key(self) -> str:
        names = ", ".join(self.world_name(world) for world in self.worlds)
        if names == "-":
            return ""
        what = "ZeRO stage x ranks" if "x" in names else "ZeRO stage"
        return f"{what}: {names.replace('-', '- (no world)')}"

    def marks(self) -> list[Mark]:
        used = {cell.mark for row in self.rows for group in row.cells for cell in group}
        return [mark for mark in MARKS if mark in used]

    def cells(self, mark: Mark) -> list[Cell]:
        return [c for row in self.rows for group in row.cells for c in group if c.mark is mark]

    def split(self, limit: int) -> tuple[list[Row], list[Row]]:
        """Split the rows into those to show and those to fold away, if there are over `limit`."""
        if len(self.rows) <= limit:
            return self.rows, []
        return [r for r in self.rows if r.notable], [r for r in self.rows if not r.notable]

    def describe_folded(self, limit: int) -> str:
        """Say how many rows `split` folds away, or nothing if there are none."""
        shown, folded = self.split(limit)
        more = "more " if shown else ""
        return f"{len(folded)} {more}scenarios passed or were skipped" if folded else ""

    def libraries(self) -> list[str]:
        """The packages whose versions are worth a column."""
        imported = sorted({name for result in self.results for name in result.imported})
        present = [name for name in LIBRARIES if any(name in r.installed for r in self.results)]
        return list(dict.fromkeys([*present, *imported]))

    def known_bugs(self) -> list[tuple[dict[str, Any], list[str]]]:
        """Each bug that showed, with the stacks that have it."""
        found: dict[str, tuple[dict[str, Any], list[str]]] = {}
        for result in self.results:
            for bug in result.known_bugs:
                if bug.get("status") == "present":
                    found.setdefault(bug["id"], (bug, []))[1].append(result.label)
        return list(found.values())

    def setting(self) -> str:
        """Where and when this was measured."""
        facts = [
            sorted({f"Python {result.python}" for result in self.results if result.python}),
            sorted({device.upper() for result in self.results for device in result.devices}),
            sorted({result.finished[:10] for result in self.results if result.finished})[-1:],
        ]
        return ", ".join(fact for group in facts for fact in group)


def _row_key(test: dict[str, Any]) -> tuple[str, str]:
    """The file and class, and the scenario."""
    return test["nodeid"].partition("[")[0].rpartition("::")[0], test["scenario"]


def _cell(result: StackResult, test: dict[str, Any] | None) -> Cell:
    if test:
        return Cell(result, _BY_OUTCOME.get(test["outcome"], UNKNOWN), test)
    if result.status == "not-built":
        return Cell(result, UNBUILT)
    return Cell(result, UNKNOWN if result.problem and not result.tests else None)
