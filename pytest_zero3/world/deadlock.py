"""Whether a world can go no further, worked out from its ranks' heartbeats.

Messages may arrive late, so arrival times prove nothing. Each rank's own clock gives a period in
which it did not move, and a world stands still only for as long as all those periods overlap.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_zero3.world.messages import INTERVAL, Beat
from pytest_zero3.world.records import PHASES, RankRecord

#: Seconds that a world must stand still for it to be a deadlock.
STALL = 2.0
#: How many times longer that is where all ranks are in the same call, which may just be slow.
_SAME_CALL = 5
#: The share of a core below which a waiting rank counts as idle.
_IDLE = 0.05
#: Heartbeats that must agree. Two could lie either side of a pause of the whole machine.
_SAMPLES = 4
#: torch's own timeouts are at least this many seconds. A shorter one was chosen on purpose.
_DEFAULT_TIMEOUT = 600.0


def _position(beat: Beat) -> tuple[object, ...]:
    return beat["stack"], beat["counts"], beat["threads"], beat["waiting_threads"]


def note_beat(record: RankRecord, beat: Beat) -> None:
    """Start a new period of stillness, unless the rank is where its last heartbeat left it."""
    last = record.beat
    if not last or _position(last) != _position(beat):
        record.first_still_beat, record.still_beats = beat, 0
    record.beat, record.counts = beat, beat["counts"]
    record.still_beats += 1
    ended = record.done and record.farewell and beat["time"] > record.farewell["time"]
    if ended and not (beat["threads"] or beat["waiting_threads"]) and record.quiet_since is None:
        record.quiet_since = beat["time"]


def _is_ahead(record: RankRecord, other: RankRecord) -> bool:
    """Whether it has entered a collective that the other rank has not."""
    return any(count > other.counts.get(group, count) for group, count in record.counts.items())


def waits_for_finished(ranks: Sequence[RankRecord]) -> bool:
    """Whether every unfinished rank has entered a collective that a finished one never did."""
    finished = [record for record in ranks if record.over]
    return all(
        record.over or any(_is_ahead(record, other) for other in finished) for record in ranks
    )


def _still_period(record: RankRecord, samples: int, spins: bool) -> tuple[float, float] | None:
    if record.killed and record.status is None:  # Its peers are about to notice.
        return None
    if record.quiet_since is not None:
        return record.quiet_since, math.inf
    first, last = record.first_still_beat, record.beat
    if not (first and last) or last["threads"] or record.still_beats < samples:
        return None
    idle = last["cpu"] - first["cpu"] <= _IDLE * (last["time"] - first["time"])
    waits = last["waiting_threads"] if record.done else last["collective"]
    return (first["time"], last["time"]) if spins or (waits and idle) else None


def stands_still(ranks: Sequence[RankRecord], seconds: float, device: str) -> bool:
    """Whether, for so long at once, every rank was finished or waited for another rank."""
    samples = min(_SAMPLES, round(seconds / INTERVAL) + 1)
    # NCCL waits by spinning, outside the call that began the collective, so only counts tell.
    start, end = -math.inf, math.inf
    for record in ranks:
        spins = device == "cuda" and any(_is_ahead(record, other) for other in ranks)
        if not (period := _still_period(record, samples, spins)):
            return False
        start, end = max(start, period[0]), min(end, period[1])
    return end - start >= seconds


def patience(ranks: Sequence[RankRecord], stall: float, deadline: float) -> float:
    """How long these ranks must stand still before that is a deadlock."""
    beats = [record.beat for record in ranks if record.beat and not record.over]
    same_call = len(beats) == len(ranks) and len({beat["collective"] for beat in beats}) == 1
    if same_call and not any(_is_ahead(a, b) for a in ranks for b in ranks):
        stall *= _SAME_CALL
    # A test may be waiting for a collective to time out.
    limit = min(deadline, _DEFAULT_TIMEOUT)
    timeouts = (beat["timeout"] or 0 for beat in beats)
    return stall + max((each for each in timeouts if each < limit), default=0)


def is_excused(ranks: Sequence[RankRecord]) -> bool:
    """Whether ranks that stand still may be doing so only because another left the test early.

    They are not where some would be stuck in any case: in an earlier phase, or each waiting for
    one of themselves or for a rank that passed.
    """
    left = [PHASES.index(record.left_in) for record in ranks if record.left_in]
    stayed = [record for record in ranks if not record.left_in]
    stuck = [record for record in stayed if not record.over]
    if not left or any(PHASES.index(record.phase) < min(left) for record in stuck):
        return False
    passed = [record for record in stayed if record.over]
    while True:
        held = [a for a in stuck if any(_is_ahead(a, b) for b in (*passed, *stuck))]
        if len(held) == len(stuck):
            return not stuck
        stuck = held
