"""Notes each weights file that a script writes, and keeps those that it is about to destroy."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from pytest_zero3 import patching
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.dumps import is_compressed
from pytest_zero3.script.rank.journal import (
    called_straight_by_script,
    callers,
    is_projects,
    script_line,
    take_first,
)
from pytest_zero3.script.rank.live import Models
from pytest_zero3.script.safety.guard import Guard
from pytest_zero3.script.safety.ledger import Ledger
from pytest_zero3.script.save_log import SaveLog, Write, exclusive
from pytest_zero3.weights.discover import SUFFIXES, may_be_named_weights

_SAVING = re.compile(r"save|push|export|dump|write|open|wrap|decorat|inner|call", re.IGNORECASE)
_WRITERS = re.compile(r"-packages/(torch|safetensors)/")
#: What these write is a download or a cache, and no work of the script's.
_CACHING = ("huggingface_hub.file_download", "torch.hub", "datasets.", "triton.")
_REMOVE_DUMMIES = ("remove_dummy_checkpoint", "save_model")
_CONVERTER = "zero_to_fp32"
_LIGHTNINGS_CONVERTER = "convert_zero_checkpoint_to_fp32_state_dict"
_WITHOUT_FROZEN = "exclude_frozen_parameters"
#: For each audit event, what it does and where its paths are: the places of the argument with the
#: name, and of the one with the descriptor that the name is relative to.
_EVENTS: dict[str, tuple[str, list[tuple[int, int | None]]]] = {
    "open": ("write", [(0, None)]),
    "os.truncate": ("change", [(0, None)]),
    "os.chmod": ("change", [(0, 2)]),
    "os.remove": ("remove", [(0, 1)]),
    "shutil.rmtree": ("remove", [(0, 1)]),
    "os.mkdir": ("mkdir", [(0, 2)]),
    "os.symlink": ("create", [(1, 2)]),
    "os.rename": ("move", [(0, 2), (1, 3)]),
    "os.link": ("link", [(0, 2), (1, 3)]),
}


class FileChange(NamedTuple):
    action: str
    paths: list[str]
    flags: int = os.O_WRONLY


def _path(value: object, folder: int | None = None) -> str | None:
    """Make a path absolute. Returns None for a descriptor, or a name that is relative to one."""
    if not isinstance(value, str | bytes | os.PathLike):
        return None
    name = os.fsdecode(value)
    return os.path.join(os.getcwd(), name) if folder in (None, -1) or os.path.isabs(name) else None


def _decode(event: str, args: tuple[Any, ...]) -> FileChange | None:
    if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
        return None
    action, places = _EVENTS[event]
    args = (*args, None)  # Before Python 3.11, rmtree gives no descriptor.
    paths = [_path(args[name], None if at is None else args[at]) for name, at in places]
    if None in paths:
        return None
    return FileChange(action, list(map(str, paths)), args[2] if event == "open" else os.O_WRONLY)


def _ask(guard: Guard, change: FileChange) -> None:
    if change.action in ("write", "change"):
        guard.write(change.paths[0], change.flags)
    else:
        getattr(guard, "create" if change.action == "mkdir" else change.action)(*change.paths)


def _may_be_weights(path: Path) -> bool:
    """torch.save takes any name, so only the known names of other things are ruled out."""
    return path.suffix not in SUFFIXES or may_be_named_weights(path.name)


def _origin(frames: Sequence[FrameType]) -> tuple[str, int] | None:
    """Of the libraries' frames inside the script's line, the one that asked for this save."""
    names = [each.f_code.co_name for each in frames]
    if not names or _SAVING.search(names[-1]):  # The script asked.
        return None
    inner = max((n for n, name in enumerate(names) if name == "save_pretrained"), default=-1)
    outer = (each for each in frames[inner + 1 :] if not _WRITERS.search(each.f_code.co_filename))
    return next(((each.f_code.co_filename, each.f_lineno) for each in outer), None)


class Watch:
    """Turns audit events, and the saves that raise none, into entries of the `SaveLog`."""

    def __init__(self, plan: Plan, models: Models) -> None:
        self._scratch, self._models = plan.scratch, models
        self._guard = Guard(Ledger(plan.scratch), plan.cwd) if plan.tiny else None
        self._ends_at_save = plan.ends_at_save
        self._log, self._rank = SaveLog(plan.scratch), int(os.environ["RANK"])
        self._thread = threading.local()
        self._read_at: int | None = None

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._thread.is_busy = True
        try:
            yield
        finally:
            self._thread.is_busy = False

    def _is_watched(self, *paths: str) -> bool:
        ours = paths and all(path.startswith(self._scratch) for path in paths)
        return not (ours or getattr(self._thread, "is_busy", False))

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS and (change := _decode(event, args)):
            if self._guard:
                _ask(self._guard, change)
            if self._is_watched(*change.paths):
                with self._unwatched():
                    self._note(change.action, *(Path(os.path.normpath(p)) for p in change.paths))
        elif event in ("subprocess.Popen", "os.system") and self._is_watched():
            with self._unwatched():
                self._note_program(args[0] if event == "os.system" else args[1])

    def _note(self, action: str, path: Path, target: Path | None = None) -> None:
        if action == "write" and path.suffix in SUFFIXES:
            self._enter(path, self._describe(path))
        elif action == "mkdir" and not os.path.lexists(path):
            with self._log.held() as log:
                log.make(path)
        elif action == "remove":
            self._note_removal(path)
        elif action == "move" and target and os.path.lexists(path):
            with self._log.held() as log:
                if is_known := path.is_dir() or path in log.writes:
                    log.keep(target, "replaced", self._rank)
                    log.move(path, target)
            if not is_known and target.suffix in SUFFIXES:
                self._enter(target, self._describe(target))

    def _note_removal(self, path: Path) -> None:
        package, frame = next(callers())
        # Before 4.31, Trainer first saves placeholders, and removes them in save_model itself.
        is_dummy = package == "transformers" and frame.f_code.co_name in _REMOVE_DUMMIES
        with self._log.held() as log:
            if is_dummy and path in log.writes:  # Trainer's, where it has no weights to export.
                log.decline(path, log.writes[path])
            elif path.name.endswith(("config.json", ".index.json")):
                for file in [file for file in log.writes if file.parent == path.parent]:
                    log.keep(file, "removed", self._rank)
            else:
                log.keep(path, "removed", self._rank)

    def _describe(self, path: Path, *, in_turn: bool = False) -> Write | None:
        """The write that is about to happen, or None if it is no save of weights."""
        frames = [frame for _, frame in callers()]
        modules = [str(frame.f_globals.get("__name__")) for frame in frames]
        if not _may_be_weights(path) or any(name.startswith(_CACHING) for name in modules):
            return None
        if self._ends_at_save:  # It has got further than the run that it is compared with.
            os._exit(0)
        # A script's own function may have the name of a library's saver.
        names = [each.f_code.co_name for each in frames if not is_projects(each.f_code.co_filename)]
        if "shutil" in modules:
            return Write(self._rank, script_line(), "copy")
        if _LIGHTNINGS_CONVERTER in names or any(name.endswith(_CONVERTER) for name in modules):
            write = Write(self._rank, script_line(), "ranks", None, names, in_turn)
            excludes = any(each.f_locals.get(_WITHOUT_FROZEN) is True for each in frames)
            return replace(write, excludes_frozen=excludes)
        depth = next((n for n, f in enumerate(frames) if is_projects(f.f_code.co_filename)), None)
        moment, origin = self._models.capture(), _origin(frames[:depth])
        write = Write(self._rank, script_line(), "live", moment, names, in_turn, depth, origin)
        steps = self._models.steps
        return replace(write, steps=steps, may_be_converted=self._read_at == steps)

    def _enter(self, path: Path, write: Write | None) -> None:
        if write:
            with self._log.held() as log:
                log.keep(path, "replaced", self._rank)
                log.wrote(path, write)

    def _note_program(self, command: Any) -> None:
        """Another program, such as zero_to_fp32.py or rm, may change any path that it is given."""
        parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
        words = [os.fsdecode(part) for part in parts]
        try:
            words += shlex.split(words[-1])
        except ValueError:
            words += words[-1].split()
        converts = any(_CONVERTER in word for word in words)
        write = Write(self._rank, script_line(), "ranks" if converts else "copy")
        write = replace(write, excludes_frozen=f"--{_WITHOUT_FROZEN}" in words)
        removes = any(os.path.basename(word) in ("rm", "mv") for word in words)
        with self._log.held() as log:
            for path in (Path(os.path.abspath(word.rpartition("=")[2])) for word in words if word):
                if not os.path.lexists(path):
                    log.make(path)
                    log.wrote(path, write)
                elif removes:
                    log.keep(path, "removed", self._rank)

    def save(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Wraps the savers that write in native code. Ranks take turns at one file."""
        target, _ = take_first(args[1:], dict(kwargs), "f" if "f" in kwargs else "filename")
        if self._guard and (named := _path(target)):
            self._guard.write(named)
        name = _path(target) or _path(getattr(target, "name", None))
        if not (name and self._is_watched(name)) or is_compressed(target):
            return wrapped(*args, **kwargs)
        path = Path(os.path.normpath(name))
        turn = Path(self._scratch, f"turn-{hashlib.sha256(os.fsencode(path)).hexdigest()}")
        with self._unwatched():
            write = self._describe(path, in_turn=bool(_path(target)))
            with exclusive(turn):
                if _path(target):
                    self._enter(path, write)
                elif write:  # The script has opened it, and what it held is gone.
                    with self._log.held() as log:
                        log.wrote(path, write)
                return wrapped(*args, **kwargs)

    def read(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if called_straight_by_script(__name__):
            self._read_at = self._models.steps
        return wrapped(*args, **kwargs)

    def export(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Wraps ``save_16bit_model``, which says only by its result that it wrote nothing."""
        if (result := wrapped(*args, **kwargs)) is False:
            call = inspect.signature(wrapped).bind(*args, **kwargs)
            call.apply_defaults()
            path = Path(call.arguments["save_dir"], call.arguments["save_filename"])
            write = Write(self._rank, script_line(), callers=["save_16bit_model"])
            with self._unwatched(), self._log.held() as log:
                log.decline(Path(os.path.abspath(path)), write)
        return result


def install(plan: Plan, models: Models) -> None:
    watch = Watch(plan, models)
    patching.wrap("watch-file-reads")(watch.read)
    patching.edit("watch-files")(lambda *_: sys.addaudithook(watch.audit))
    patching.wrap("watch-saves")(watch.save)
    patching.wrap("watch-exports")(watch.export)
