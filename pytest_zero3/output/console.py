"""Progress on standard error, output files, and ending cleanly on a signal."""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import plain

T = TypeVar("T")

_QUIET_SECONDS = 30
_REFRESH_SECONDS = 0.5


class Console:
    """Progress on standard error, about the current ``subject``.

    On a terminal, one status line is rewritten until something is said. In a log, each kind of
    status is a line the first time, and counts are left out.
    """

    def __init__(self) -> None:
        self.subject = ""
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._last = time.monotonic()
        self._logged: set[str] = set()

    @cached_property
    def _line(self) -> Any:
        from rich.console import Console as Terminal
        from rich.live import Live

        return Live(
            console=Terminal(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def say(self, text: str) -> None:
        """Print a line that stays."""
        self.clear()
        print(plain(text), file=sys.stderr, flush=True)
        self._last = time.monotonic()

    def status(self, text: str) -> None:
        line = plain(f"{self.subject}: {text}")
        if not self._is_terminal:
            if (kind := re.sub(r"\d+", "", text.partition(" ")[0])) not in self._logged:
                self._logged.add(kind)
                self.say(line)
            return
        from rich.text import Text

        self._line.start()
        self._line.console.show_cursor()  # A kill would otherwise leave it hidden.
        self._line.update(Text(line, no_wrap=True, overflow="ellipsis"), refresh=True)

    def tests(self, count: str) -> None:
        if self._is_terminal:
            self.status(f"{count} tests" if count else "starting pytest")

    def now_and_then(self, text: Callable[[], str]) -> None:
        """Show a status that keeps changing: twice a second on a terminal, rarely in a log."""
        pause = _REFRESH_SECONDS if self._is_terminal else _QUIET_SECONDS
        if time.monotonic() - self._last > pause:
            (self.status if self._is_terminal else self.say)(text())
            self._last = time.monotonic()

    def clear(self) -> None:
        """Remove the status line."""
        if self._is_terminal:
            self._line.stop()

    def track(self, items: Iterable[T], unit: str) -> Iterator[T]:
        """Yield the items. On a terminal, count them in the status line once that takes a while."""
        total = f"/{len(items):,}" if isinstance(items, Sized) else ""
        shown = False
        for number, item in enumerate(items, 1):
            yield item
            if self._is_terminal and time.monotonic() - self._last > _REFRESH_SECONDS:
                self.status(f"{number:,}{total} {unit}s")
                self._last, shown = time.monotonic(), True
        if shown:
            self.clear()


def check_outputs(paths: Iterable[Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """Find out now, and not after an hour of tests, that a result cannot be saved."""
    seen = set()
    kept = {Path(path).resolve() for path in inputs if path}
    for path in filter(None, paths):
        if path.resolve() in kept:
            raise Zero3Error(f"{path} is an input, and would be lost; write to another file")
        if path.resolve() in seen:
            raise Zero3Error(f"{path} is named twice; give each output its own file")
        seen.add(path.resolve())
        nearest = next(each for each in [path, *path.absolute().parents] if each.exists())
        if (nearest == path) == nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise Zero3Error(f"cannot write {path}; name a file in a folder that you can write")


def write_output(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Zero3Error(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def interrupt_on_terminate() -> Iterator[None]:
    """Treat SIGTERM, which a cancelled CI job gets, as Ctrl-C, so that no world outlives us."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
