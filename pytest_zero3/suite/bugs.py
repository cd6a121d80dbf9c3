"""Reads ``known_bugs.toml``."""

from __future__ import annotations

import dataclasses
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from pytest_zero3 import KnownBug
from pytest_zero3.world_ids import scenario_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@cache
def records() -> dict[str, dict[str, Any]]:
    data = tomllib.loads(Path(__file__).with_name("known_bugs.toml").read_text(encoding="utf-8"))
    return dict(data["bugs"])


def matches(pattern: str, test: str) -> bool:
    """Only ``*`` is special in a pattern, as brackets are part of a test's name."""
    scenario = scenario_name(test)
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), scenario) is not None


def of_test(name: str) -> list[KnownBug]:
    fields = {field.name for field in dataclasses.fields(KnownBug)}
    found = []
    for key, record in records().items():
        strict = any(matches(pattern, name) for pattern in record["scenarios"])
        if strict or any(matches(pattern, name) for pattern in record.get("may_break", [])):
            values = {field: record[field] for field in fields & record.keys()}
            found.append(bug := KnownBug(id=key, strict=strict, **values))
            if unmeasured := record.get("maybe_affected"):
                found.append(dataclasses.replace(bug, affected=unmeasured, strict=False))
    return found
