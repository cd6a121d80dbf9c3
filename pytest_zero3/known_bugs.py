"""Known bugs: strict expected failures that depend on the installed versions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from pytest_zero3 import libraries
from pytest_zero3.compat import tomllib


class Where(NamedTuple):
    """A test's name, and the world that it runs in."""

    name: str
    stage: int
    size: int
    device: str


@dataclass(frozen=True, kw_only=True)
class KnownBug:
    """An upstream bug, for ``@pytest.mark.zero_known_bug``."""

    id: str
    title: str
    #: The fix or the workaround.
    advice: str
    #: Requirements, such as ``"peft==0.15.0"``, that all hold where the bug is present.
    affected: Sequence[str]
    #: A regular expression that is searched for in ``ExceptionType: message``.
    failure: str
    link: str | None = None
    #: For a bug with no fix yet, the newest versions that it was seen on.
    last_seen: Mapping[str, str] = field(default_factory=dict)
    stages: Sequence[int] = (0, 1, 2, 3)
    devices: Sequence[str] = ("cpu", "cuda")
    min_world_size: int = 1
    max_world_size: int | None = None
    #: False where the bug may break this test but need not.
    strict: bool = True

    def applies(self, where: Where) -> bool:
        return (
            where.stage in self.stages
            and where.device in self.devices
            and self.min_world_size <= where.size <= (self.max_world_size or where.size)
            and all(map(libraries.may_be_satisfied, self.affected))
        )

    def explains(self, error_type: str, message: str) -> bool:
        """Whether an exception, given by its class's name and its message, is this bug."""
        return bool(re.search(self.failure, f"{error_type}: {message}", re.DOTALL))

    def may_be_fixed(self) -> bool:
        """Whether something newer is installed than any release that it was seen on.

        So is a pre-release or a checkout, which may be from before or after the fix. That holds for
        any library under test, as one can work around another's bug.
        """
        is_unreleased = libraries.any_is_unreleased() or any(
            map(libraries.is_prerelease, self.affected)
        )
        return is_unreleased or any(
            (found := libraries.version(name)) and Version(Version(found).public) > Version(seen)
            for name, seen in self.last_seen.items()
        )


@cache
def records() -> dict[str, dict[str, Any]]:
    """The records of ``suite/known_bugs.toml``, by id."""
    file = Path(__file__).with_name("suite") / "known_bugs.toml"
    return dict(tomllib.loads(file.read_text(encoding="utf-8"))["bugs"])


def recorded(key: str) -> KnownBug:
    record = records()[key]
    known = {each.name for each in fields(KnownBug)} & record.keys()
    return KnownBug(id=key, **{name: record[name] for name in known})
