"""What a search found. The fields are the JSON format: see docs/bisect.md."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Probe:
    #: ``release`` or ``commit``.
    kind: str
    #: The version, or the whole hash.
    id: str
    verdict: str
    reason: str
    runs: int
    imported: str | None
    forced: list[str]
    seconds: float
    resumed: bool

    @property
    def name(self) -> str:
        return self.id[:9] if self.kind == "commit" else self.id


@dataclass(frozen=True)
class Suspect:
    """A release, which has only an `id`, or a commit."""

    id: str
    subject: str | None = None
    author: str | None = None
    author_date: str | None = None
    url: str | None = None
    pull_request: int | None = None
    pull_request_url: str | None = None


@dataclass(frozen=True)
class Boundary:
    #: ``bad`` for a break and ``good`` for a fix.
    first: str
    #: The answer, or None where unknown probes hide it.
    found: Suspect | None
    #: Every one that may be the answer, oldest first.
    suspects: list[Suspect]


@dataclass
class BisectResult:
    package: str
    good: str
    bad: str
    stack: str
    installed: dict[str, str]
    command: str
    #: The tests that tell the ends apart, and how each fails at the bad end.
    fault: dict[str, str] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)
    release: Boundary | None = None
    commit: Boundary | None = None
    #: For a commit found on a patch branch: the commit on the main line with the same edits.
    same_change: Suspect | None = None
    notes: list[str] = field(default_factory=list)
    #: Whether the finest search that was asked for named one release or commit.
    conclusive: bool = False
