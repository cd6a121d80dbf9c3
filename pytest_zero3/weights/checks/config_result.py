"""What holding weights to their config found, and how far that check went."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_zero3.weights.findings import Finding


class Coverage(NamedTuple):
    """What the keys were held to, and why some or all of them could not be. Both may be set."""

    against: str | None = None
    unchecked: str | None = None


@dataclass
class ConfigResult:
    coverage: Coverage
    findings: list[Finding] = field(default_factory=list)
    #: The saved keys whose shapes are known to be right, however odd they look.
    vouched: frozenset[str] = frozenset()
