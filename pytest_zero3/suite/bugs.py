"""Which records of ``known_bugs.toml`` a scenario expects."""

from __future__ import annotations

import dataclasses
import re
from functools import cache

from pytest_zero3.known_bugs import KnownBug, recorded, records
from pytest_zero3.world_ids import scenario_name


@cache
def _any_of(*patterns: str) -> re.Pattern[str]:
    """Only ``*`` is special in a pattern, as brackets are part of a test's name."""
    return re.compile("|".join(".*".join(map(re.escape, each.split("*"))) for each in patterns))


def matches(pattern: str, test: str) -> bool:
    return bool(_any_of(pattern).fullmatch(scenario_name(test)))


def of_test(name: str) -> list[KnownBug]:
    found, scenario = [], scenario_name(name)
    for key, record in records().items():
        strict = bool(_any_of(*record["scenarios"]).fullmatch(scenario))
        if strict or _any_of(*record.get("may_break", [])).fullmatch(scenario):
            bug = dataclasses.replace(recorded(key), strict=strict)
            if undefined := record.get("undefined_on"):
                found.append(dataclasses.replace(bug, devices=undefined, failure="", strict=False))
                bug = dataclasses.replace(
                    bug, devices=[d for d in bug.devices if d not in undefined]
                )
            found.append(bug)
            if unmeasured := record.get("maybe_affected"):
                found.append(dataclasses.replace(bug, affected=unmeasured, strict=False))
    return found
