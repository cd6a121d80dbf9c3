"""``verify_save``: holds what was just saved to the live model, on every rank at once."""

from __future__ import annotations

import math
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from pytest_zero3.errors import Zero3Error
from pytest_zero3.guard.compare import from_json
from pytest_zero3.guard.contents import Contents, Listing, contents_of
from pytest_zero3.guard.exports import SetOutcome, verify_export
from pytest_zero3.guard.live import Live
from pytest_zero3.guard.meeting import Absent, Meeting, Unverified, trouble
from pytest_zero3.guard.tags import verify_tag
from pytest_zero3.output.text import printable
from pytest_zero3.weights import Finding, WeightsError
from pytest_zero3.weights.checkpoint import Checkpoint
from pytest_zero3.weights.findings import has_error
from pytest_zero3.weights.manifest import unwrap
from pytest_zero3.weights.names import grouped
from pytest_zero3.weights.recovery import with_recovery
from pytest_zero3.weights.references import as_path
from pytest_zero3.weights.render import render

TIMEOUT = 1800.0
#: How long rank 0 waits for the others to arrive. It is well below NCCL's own timeout.
PATIENCE = 120.0

#: On rank 0, the marks of the exports and tags that were found sound.
_verified: set[int] = set()


class GuardWarning(UserWarning):
    """A bad save that was not to raise, a save that could not be verified, or a known bug."""


@dataclass(frozen=True)
class Policy:
    """The options of `verify_save`, which the callbacks share."""

    warn: bool = False
    strict: bool = False
    exclude_frozen_parameters: bool = False
    timeout: float = TIMEOUT

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise Zero3Error(f"timeout is {self.timeout!r}; give a number of seconds above 0")


@dataclass
class SaveVerdict:
    findings: list[Finding] = field(default_factory=list)
    #: Why some or all of the save could not be verified.
    doubts: list[str] = field(default_factory=list)

    def enforce(self, path: object, policy: Policy) -> bool:
        """Raise or warn as the policy says. Returns whether the whole save was found sound."""
        __tracebackhide__ = True
        is_bad = has_error(self.findings)
        if is_bad and not policy.warn:
            raise WeightsError(self.findings)
        if self.findings:
            warnings.warn(render(self.findings), GuardWarning, stacklevel=3)
        if self.doubts:
            doubt = printable(f"the save at {path} was not verified: {'; '.join(self.doubts)}")
            if policy.strict:
                raise Zero3Error(doubt)
            warnings.warn(doubt, GuardWarning, stacklevel=3)
        return not (is_bad or self.doubts)


def verify_save(
    model: Any,
    path: str | os.PathLike[str],
    *,
    warn: bool = False,
    strict: bool = False,
    exclude_frozen_parameters: bool = False,
    timeout: float = TIMEOUT,
) -> bool:
    """Raise ``WeightsError`` on every rank unless the files at ``path`` hold the live weights.

    Call it on every rank, right after the save. It needs no barrier, and gathers nothing.

    With ``warn``, a bad save is a ``GuardWarning``. So is a save that cannot be verified, unless
    ``strict`` makes that a ``Zero3Error``. ``exclude_frozen_parameters`` says that the rank files
    were saved with that option. ``timeout`` bounds each wait for other ranks, in seconds.
    Returns True if every value was verified.
    """
    __tracebackhide__ = True
    policy = Policy(warn, strict, exclude_frozen_parameters, timeout)
    if (place := as_path(path)) is None:
        raise Zero3Error(f"verify_save needs a path, not a {type(path).__name__}")
    return judge(unwrap(model), place, policy).enforce(place, policy)


def judge(
    model: Any, path: Path, policy: Policy, series: str = "", patience: float = PATIENCE
) -> SaveVerdict:
    """Reach the same verdict on every rank. It raises nothing and draws no random number."""
    verdict, meeting = SaveVerdict(), Meeting(policy.timeout)
    try:
        with same_random_state():
            is_full = meeting.convene(series, str(path), patience)
            _Verification(meeting, path, policy, verdict).run(model, is_full)
    except Exception as error:
        verdict.doubts.append(trouble(error))
    return verdict


@contextmanager
def same_random_state() -> Iterator[None]:
    """A model's constructor, an import or a saver may draw from any of these."""
    import numpy
    import torch

    states = random.getstate(), numpy.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


class _Agreed(TypedDict):
    """The listing that counts, and the ranks that see its exports."""

    listing: Listing
    readers: list[int]


@dataclass
class _Verification:
    meeting: Meeting
    path: Path
    policy: Policy
    verdict: SaveVerdict
    live: Live = field(init=False)
    contents: Contents = field(init=False)

    def run(self, model: Any, is_full: bool) -> None:
        agreed = self.meeting.step(lambda: self._look(model, is_full), _agree)
        listing, readers = agreed["listing"], agreed["readers"]
        self.verdict.findings += map(from_json, listing["findings"])
        if listing["tag"]:
            lenient = self.policy.exclude_frozen_parameters
            folder = Path(os.path.normpath(self.path / listing["tag"]))
            with self._one_set():
                self._take(verify_tag(self.meeting, self.live, folder, may_lack_frozen=lenient))
        is_tag_bad = has_error(self.verdict.findings)
        for name, adapter in listing["exports"].items():
            export = self.contents.exports[name] if self.meeting.rank in readers else None
            place = os.path.normpath(self.path / name)
            with self._one_set():
                found = verify_export(self.meeting, self.live, export, adapter, readers, place)
                if not is_tag_bad and found["findings"]:
                    self._add_rescue(found, export, readers[0])
                self._take(found)
        if not has_error(self.verdict.findings):
            _verified.update((listing["exports_mark"], listing["tag_mark"]))

    def _look(self, model: Any, is_full: bool) -> Listing:
        self.live = Live(model)
        self.contents = contents_of(self.path, self.live)
        if not is_full and (self.live.manifest.regions or self.contents.listing["tag"]):
            raise Zero3Error("some ranks did not come to verify it; make the call on every rank")
        return self.contents.listing

    @contextmanager
    def _one_set(self) -> Iterator[None]:
        """Having no verdict on one set of weights does not end the look at the others."""
        try:
            yield
        except Absent:
            raise
        except Unverified as doubt:
            self.verdict.doubts.append(str(doubt))

    def _take(self, outcome: SetOutcome) -> None:
        self.verdict.findings += map(from_json, outcome["findings"])
        if keys := outcome["unverified"]:
            problem = "are computed from partitioned weights, or are not in memory"
            self.verdict.doubts.append(f"the values of {grouped(keys)[0]} {problem}")

    def _add_rescue(self, found: SetOutcome, export: Checkpoint | None, reader: int) -> None:
        def advise() -> list[dict[str, Any]]:
            if export is None or self.meeting.rank != reader:
                return []
            findings = [from_json(each) for each in found["findings"]]
            return [asdict(each) for each in with_recovery(export, findings)]

        with self._one_set():
            found["findings"] = self.meeting.step(advise, lambda lists: lists[reader])


def _agree(listings: list[Listing]) -> _Agreed:
    """Take the view of the first rank that sees a save, which is rank 0 unless another wrote it."""
    seeing = (each for each in listings if each["exports"] or each["tag"])
    chosen = next(seeing, listings[0])
    readers = [
        rank
        for rank, each in enumerate(listings)
        if (each["exports"], each["exports_mark"]) == (chosen["exports"], chosen["exports_mark"])
    ]
    # A folder that is saved into in two ways keeps the earlier save of the other kind.
    is_old = chosen["exports_mark"] in _verified, chosen["tag_mark"] in _verified
    if chosen["tag"] and chosen["exports"] and is_old == (True, False):
        chosen["exports"] = {}
    elif chosen["tag"] and chosen["exports"] and is_old == (False, True):
        chosen["tag"] = None
    return {"listing": chosen, "readers": readers}
