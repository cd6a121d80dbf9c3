"""The commands that a posted shell script would run. bash works them out, and starts none."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_zero3.configs import pasted
from pytest_zero3.errors import Zero3Error

_SECONDS = 10
_MOST_BYTES = 100_000
_PRELUDE = Path(__file__).with_suffix(".bash")
#: bash keeps these itself.
_OF_THE_SHELL = ("PATH", "PWD", "OLDPWD", "SHLVL", "_")
#: These would have bash run something of their own.
_HOOKS = ("BASH", "ENV", "SHELLOPTS", "POSIXLY_CORRECT")


@dataclass(frozen=True)
class ShellLine:
    words: list[str]
    #: What the script had exported by then.
    variables: dict[str, str]
    #: The argument of each ``cd`` before it.
    moves: list[str]

    def folder(self, root: Path, start: Path) -> Path:
        """Where it runs, from ``root``. A ``cd`` out of that, or to nowhere, is passed over."""
        here = before = start
        for move in self.moves:
            there = before if move == "-" else Path(os.path.relpath(root / here / move, root))
            if move and ".." not in there.parts and os.path.isdir(root / there):
                before, here = here, there
        return here


def joined(text: str) -> str:
    """Mend the continued lines of a pasted command: spaces after ``\\``, and gaps below it."""
    text = re.sub(r"\\[ \t]*\r?\n", "\\\\\n", text.replace("\xa0", " "))
    return re.sub(r"\\\n(?:[ \t]*(?:#.*)?\n)+(?=[ \t]*--)", "\\\\\n", text)


def read(name: str, cwd: Path) -> str:
    try:
        return pasted.unfenced(pasted.read(cwd / name))
    except ValueError:
        raise Zero3Error(f"{name} has several code blocks; keep the one with the script") from None


def lines(
    name: str, text: str, arguments: list[str], variables: dict[str, str], cwd: Path
) -> list[ShellLine]:
    if not (bash := shutil.which("bash")):
        raise Zero3Error(f"{name}: reading it needs bash; give the launch command in it")
    if len(text.encode()) > _MOST_BYTES:
        raise Zero3Error(f"{name} is over the limit of {_MOST_BYTES:,} bytes")
    text = re.sub(r"(?m)^\$ ", "", joined(text))
    env = {
        key: value for key, value in (os.environ | variables).items() if not key.startswith(_HOOKS)
    }
    with tempfile.TemporaryFile() as report, tempfile.TemporaryFile() as errors:
        env |= {"PATH": os.devnull, "__zero3_fd": str(report.fileno())}
        env["__zero3_prelude"] = _PRELUDE.read_text()
        with subprocess.Popen(
            [bash, "--norc", "-r", "-c", f'eval "$__zero3_prelude"; {text}\n', name, *arguments],
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            pass_fds=[report.fileno()],
            start_new_session=True,
        ) as process:
            try:
                process.wait(_SECONDS)
            except subprocess.TimeoutExpired:
                raise Zero3Error(f"{name} does not end; give the launch command in it") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        errors.seek(0)
        if wrong := re.search(
            r"line \d+: (syntax error|unexpected EOF).*", os.fsdecode(errors.read())
        ):
            raise Zero3Error(f"{name}: {wrong[0]}; mend it, or give the launch command in it")
        report.seek(0)
        return [_line(each, env) for each in _records(os.fsdecode(report.read()))]


def _records(report: str) -> Iterator[str]:
    begun: dict[str, str] = {}
    for process, _, field in (each.partition(" ") for each in report.split("\0")):
        if field == "\2":
            yield begun.pop(process, "").replace("\3", "\n")
        else:
            begun[process] = f"{begun.get(process, '')}{field}\0"


def _line(record: str, before: dict[str, str]) -> ShellLine:
    exported, _, words = record.partition("\1\0")
    pairs = (each.partition("=") for each in exported.split("\0")[:-1])
    new = {k: value for k, _, value in pairs if before.get(k) != value and k not in _OF_THE_SHELL}
    moves = new.pop("__zero3_cd", "").splitlines()
    return ShellLine(words.split("\0")[:-1], new, moves)
