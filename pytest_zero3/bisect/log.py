"""The log of a search: JSON lines, only ever appended to, from which a search resumes."""

from __future__ import annotations

import fcntl
import json
from collections import defaultdict
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from pytest_zero3.bisect.verdict import Observation, Outcome
from pytest_zero3.errors import Zero3Error

FORMAT = "pytest-zero3-bisect-log"
FORMAT_VERSION = 1


class Log:
    """The log file of one search, locked while it is open.

    `search` is a digest of everything that a run depends on, so only the same search resumes.

    `earlier` holds its runs since it last began. A search that ended begins anew.
    """

    def __init__(self, path: Path, search: str, command: str, fresh: bool = False) -> None:
        self.path = path
        self._search = search
        self.earlier: dict[str, list[Observation]] = defaultdict(list)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+", encoding="utf-8", errors="replace")
        except OSError as error:
            raise Zero3Error(f"cannot write the log {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read()
        except BlockingIOError:
            self.close()
            raise Zero3Error(f"another search is writing {path}; wait, or give --log") from None
        except Zero3Error:
            self.close()
            raise
        if fresh or not self.earlier:
            self.earlier.clear()
            self._write("begin", format=FORMAT, version=FORMAT_VERSION, command=command)

    def _read(self) -> None:
        self._file.seek(0)
        text = self._file.read()
        entries = [_parse(line) for line in text.lstrip("\ufeff").split("\n") if line.strip()]
        if entries and entries[0].get("format") != FORMAT:
            raise Zero3Error(f"{self.path} is not a bisect log; give --log a new file")
        if any(entry.get("version", FORMAT_VERSION) != FORMAT_VERSION for entry in entries):
            raise Zero3Error(f"{self.path} is from a newer pytest-zero3; give --log a new file")
        if text and not text.endswith("\n"):
            self._file.write("\n")
        for entry in entries:
            if entry.get("search") != self._search:
                continue
            if entry.get("event") in ("begin", "end"):
                self.earlier.clear()
            elif entry.get("event") == "run":
                values = {f.name: entry[f.name] for f in fields(Observation) if f.name in entry}
                tests = {name: Outcome(**test) for name, test in values.pop("tests").items()}
                self.earlier[entry["candidate"]].append(Observation(tests, **values))

    def add(self, candidate: str, run: Observation) -> None:
        self._write("run", candidate=candidate, **asdict(run))

    def end(self) -> None:
        self._write("end")

    def close(self) -> None:
        self._file.close()

    def _write(self, event: str, **values: object) -> None:
        self._file.write(json.dumps({"event": event, "search": self._search, **values}) + "\n")
        self._file.flush()


def _parse(line: str) -> dict[str, Any]:
    """Parse one line. A line that a crash cut short gives an empty entry."""
    try:
        entry = json.loads(line)
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}
