"""The day on which a report was posted, as its text gives it."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import re

_DAY = (
    r"(\d{4}[-/.年]\d\d?[-/.月]\d\d?|\d{8}(?!\d)|[a-z]{3,9}\.? \d\d?(?:st|nd|rd|th)?,? \d{4}"
    r"|\d\d?(?:st|nd|rd|th)?[- ][a-z]{3,9}\.?,?[- ]\d{4})"
)
_LABEL = r"^[^\w\n]*date ?[:\uff1a][\s*`'\"]*"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
#: As a user adds it, alone on the first line or not, or as GitHub gives it.
_POSTED = [
    re.compile(each, re.IGNORECASE | re.MULTILINE)
    for each in (
        rf"{_LABEL}{_WEEKDAY}{_DAY}",
        rf"\A\W*{_DAY}日?[^\w\n]*$",
        rf"\b(?:opened(?: this issue)?|commented)(?: on)?\s+{_DAY}",
        rf'"created_?at":\s*"{_DAY}',
    )
]
#: With the year last, the order of day and month would be a guess.
_FORMS = ("%Y %m %d", "%Y%m%d", "%b %d %Y", "%B %d %Y", "%d %b %Y", "%d %B %Y")
_SPARE_LETTERS = re.compile(r"(?<=\d)(?:st|nd|rd|th)|(?<=sep)t\b", re.IGNORECASE)
#: A value with a number in its first two words, unlike ``date: str``.
_MEANT = re.compile(rf"{_LABEL}((?:[a-z]+\.?,? )?\d.{{0,40}})", re.IGNORECASE)


def posted(text: str) -> datetime.date | None:
    days = (
        re.sub(r"[\W年月]+", " ", _SPARE_LETTERS.sub("", day))
        for each in _POSTED
        for day in each.findall(text)
    )
    for day, form in itertools.product(dict.fromkeys(days), _FORMS):
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(day, form).date()
    return None


def unread(text: str) -> str | None:
    """What to tell of the first ``date:`` line, if it gives no sure day."""
    for number, line in enumerate(text.split("\n"), 1):
        if meant := _MEANT.match(line):
            if posted(line):
                break
            return (
                f"the date on line {number}, {meant[1].strip()!r}, is not read: "
                "write it as year-month-day, like 2025-02-07"
            )
    return None
