"""Progress on standard error, output files, and ending cleanly on a signal."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.stacks.text import plain

_QUIET_SECONDS = 30


class Console:
    """On a terminal one status line is rewritten. In a log it is repeated now and then."""

    def __init__(self) -> None:
        self.subject = ""
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._last = time.monotonic()

    def say(self, text: str) -> None:
        """A line that stays."""
        print("\r\x1b[K" * self._live + plain(text), file=sys.stderr, flush=True)
        self._last = time.monotonic()

    def status(self, text: str) -> None:
        line = plain(f"{self.subject}: {text}")
        if self._live:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="", file=sys.stderr, flush=True)
        else:
            self.say(line)

    def tests(self, count: str) -> None:
        if self._live or time.monotonic() - self._last > _QUIET_SECONDS:
            self.status(f"{count} tests" if count else "starting pytest")

    def clear(self) -> None:
        print("\r\x1b[K" * self._live, end="", file=sys.stderr, flush=True)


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
