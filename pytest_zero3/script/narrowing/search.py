"""Chooses the next trial. Each function is given one that remembers its answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto

_NEAR = 4


class Answer(Enum):
    """What became of the fault in a trial."""

    SAME = auto()
    GONE = auto()
    #: The trial failed in another way, or did less, so it tells nothing.
    UNKNOWN = auto()


def first_good(releases: Sequence[str], trial: Callable[[str], Answer]) -> str | None:
    """The earliest of these later releases that was seen without the fault.

    A script outlives only so many releases. Until one is good, one that tells nothing is too new.
    After the newest it looks near by, as most bugs are mended within a few releases of a report.
    """
    releases, may_skip = list(releases), True
    low, high, good = -1, len(releases), None
    middle = high - 1
    while high - low > 1:
        outcome = trial(releases[middle])
        if outcome is Answer.GONE:
            high, good = middle, releases[middle]
        elif outcome is Answer.UNKNOWN and good and may_skip:  # One release may be broken.
            del releases[middle]
            high, may_skip = high - 1, False
        elif outcome is Answer.SAME or good:
            low = middle
        else:
            high = middle
        middle = min((low + high) // 2, _NEAR * (low + 2) - 1)
    return good


def enough(
    names: Sequence[str],
    with_only: Callable[[Sequence[str]], Answer],
    most: int,
    kept: Sequence[str] = (),
) -> list[str]:
    """Of changes that remove the fault along with ``kept``, as few as still do.

    Once it is clear that those are more than ``most``, the search ends with too many.
    """
    if len(names) == 1 or most < 1:
        return [*names]
    first, second = names[: len(names) // 2], names[len(names) // 2 :]
    for half in (first, second):
        if with_only([*kept, *half]) is Answer.GONE:
            return enough(half, with_only, most, kept)
    found = enough(first, with_only, most - 1, [*kept, *second])
    return found + enough(second, with_only, most - len(found), [*kept, *found])


def needed(names: Sequence[str], without: Callable[[Sequence[str]], Answer]) -> Iterator[str]:
    """Each setting that was seen to take the fault away when it alone was left out."""
    if not names or (outcome := without(names)) is Answer.SAME:
        return
    if len(names) == 1:
        yield from names if outcome is Answer.GONE else ()
        return
    half = len(names) // 2
    yield from needed(names[:half], without)
    yield from needed(names[half:], without)
