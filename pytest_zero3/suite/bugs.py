"""Which records of ``known_bugs.toml`` a scenario expects."""

from __future__ import annotations

import dataclasses
import re

from pytest_zero3.known_bugs import KnownBug, recorded, records
from pytest_zero3.world_ids import scenario_name


def matches(pattern: str, test: str) -> bool:
    """Only ``*`` is special in a pattern, as brackets are part of a test's name."""
    scenario = scenario_name(test)
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), scenario) is not None


def of_test(name: str) -> list[KnownBug]:
    found = []
    for key, record in records().items():
        strict = any(matches(pattern, name) for pattern in record["scenarios"])
        if strict or any(matches(pattern, name) for pattern in record.get("may_break", [])):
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
