"""The known bugs that a session met, by library, with silent losses before crashes."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from pytest_zero3 import libraries
from pytest_zero3.plugin.attached import Bug

_ORDER = ("silent", "crash", "hang", None)
_LABEL = 10


def lines(bugs: Iterable[Bug], width: int, *, is_verbose: bool) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is a heading. ``is_verbose`` adds each bug's id and link."""
    groups: dict[str | None, list[Bug]] = {}
    for bug in sorted(bugs, key=lambda bug: _ORDER.index(bug["effect"])):
        groups.setdefault(bug["library"], []).append(bug)
    for library, found in groups.items():
        yield (
            " ".join(filter(None, [library or "any version", libraries.version(library or "?")])),
            True,
        )
        for bug in found:
            text = f"{bug['title'].rstrip('.')}."
            if bug["effect"]:
                text += f" {bug['advice']}"
            if is_verbose:
                text += f" [{bug['id']}] {bug['link'] or ''}"
            label = f"  {bug['effect'] or 'fixed'}".ljust(_LABEL)
            wrapper = textwrap.TextWrapper(width, label, " " * _LABEL, break_on_hyphens=False)
            wrapper.break_long_words = False
            for line in wrapper.wrap(text):
                yield line, False
