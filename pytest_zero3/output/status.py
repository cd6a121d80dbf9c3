"""The exit statuses of every ``zero3`` command."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum


class Status(IntEnum):
    SOUND = 0
    FAULT = 1
    #: Also misuse, and a crash of our own.
    NO_VERDICT = 2

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


def overall(statuses: Iterable[Status]) -> Status:
    """The status of several runs. A fault outweighs a run without a verdict."""
    found = set(statuses)
    if Status.FAULT in found:
        return Status.FAULT
    return Status.SOUND if found == {Status.SOUND} else Status.NO_VERDICT
