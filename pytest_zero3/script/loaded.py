"""What the ranks found when they checked their own parts of a model whose weights were set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_zero3.script.saved import describe_line
from pytest_zero3.weights.findings import Finding
from pytest_zero3.world.records import RankRecord

_WHEN = {"restored": "", "scheduled": "", "read": "", "changed": " after its engine was built"}


@dataclass(frozen=True)
class LoadedWeights:
    """One time that a script set a model's weights."""

    #: ``loaded``, ``initialised``, ``written``, ``resized`` or ``merged`` under ZeRO-3,
    #: ``restored`` from a checkpoint, or ``changed`` after its engine was built. A learning rate is
    #: ``scheduled``, and a setting is ``read``. A weight is ``saved`` where no file can show that.
    action: str
    name: str
    line: str | None
    tensors: int
    findings: tuple[Finding, ...]

    @property
    def summary(self) -> str:
        """What to say where it is broken."""
        if self.action == "changed":
            return "weights that were set after the engine was built were lost"
        return f"{self.name} was {self.action} wrongly"

    @property
    def manner(self) -> str:
        return self.action + _WHEN.get(self.action, " under ZeRO-3")


def collect(ranks: Sequence[RankRecord]) -> list[LoadedWeights]:
    """One entry for each model and line, with the keys that any rank found wrong."""
    found: dict[tuple[str, str, str | None], LoadedWeights] = {}
    for event in (each for record in ranks for each in record.events):
        if event["kind"] != "checked":
            continue
        key = event["action"], event["name"], describe_line(event["line"])
        known = found.get(key) or LoadedWeights(*key, event["tensors"], ())
        findings = {each.message: each for each in known.findings}
        for fields in event["findings"]:
            old = findings.get(fields["message"]) or Finding(**fields)
            keys = tuple(dict.fromkeys([*old.keys, *fields["keys"]]))
            findings[old.message] = replace(old, keys=keys)
        found[key] = replace(known, findings=tuple(findings.values()))
    return list(found.values())
