"""Tells the controller which weights files a script writes, and from which of its lines."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
import weakref
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.errors import Zero3Error
from pytest_zero3.frameworks import engines
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank.journal import callers, script_line, take_first, tell
from pytest_zero3.script.safety.guard import Guard
from pytest_zero3.script.safety.ledger import Ledger
from pytest_zero3.weights.discover import SUFFIXES
from pytest_zero3.weights.manifest import Manifest, describe

#: What these write is a download or a cache, and no work of the script's.
_CACHING = ("huggingface_hub.file_download", "torch.hub", "datasets.", "triton.")


def _path(value: object, folder: int | None = None) -> str | None:
    """Make a path absolute. Returns None for a descriptor, or a name that is relative to one."""
    if not isinstance(value, str | bytes | os.PathLike):
        return None
    name = os.fsdecode(value)
    return os.path.join(os.getcwd(), name) if folder in (None, -1) or os.path.isabs(name) else None


def _check(guard: Guard, event: str, args: tuple[Any, ...]) -> None:
    """Put an audit event before the guard."""
    if event == "open":
        if args[2] & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and (path := _path(args[0])):
            guard.write(path, args[2])
    elif event in ("os.truncate", "os.chmod"):
        if path := _path(args[0], *args[2:3]):
            guard.write(path, os.O_WRONLY)
    elif event in ("os.remove", "shutil.rmtree"):
        if path := _path(*args):
            guard.remove(path)
    elif event in ("os.mkdir", "os.symlink"):
        if path := _path(args[0 if event == "os.mkdir" else 1], args[2]):
            guard.create(path)
    elif event in ("os.rename", "os.link"):
        source, target = _path(args[0], args[2]), _path(args[1], args[3])
        if source and target:
            (guard.move if event == "os.rename" else guard.link)(source, target)


class Watch:
    """Turns audit events, and the saves that raise none, into events for the controller."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.guard = Guard(Ledger(plan.scratch), os.getcwd()) if plan.tiny else None
        self._models: list[weakref.ref[Any]] = []
        self._manifests: list[Manifest] = []

    def engine(self, engine: Any) -> None:
        self._models.append(weakref.ref(engine.module))
        config = json.loads(json.dumps(engine.config, default=str))
        stage, size, partitioned = engines.inspect(engine)
        tell(
            {
                "kind": "engine",
                "stage": stage,
                "size": size,
                "partitioned": partitioned,
                "config": config,
            }
        )

    def wrote(self, path: str | None) -> None:
        if not path or path.startswith(self._plan.scratch):
            return
        if any(str(f.f_globals.get("__name__")).startswith(_CACHING) for _, f in callers()):
            return
        manifests = []
        for model in (each for reference in self._models if (each := reference()) is not None):
            with contextlib.suppress(Zero3Error):  # It is split by another scheme than ZeRO.
                manifests.append(describe(model))
        if manifests != self._manifests:
            self._manifests = manifests
            tell({"kind": "models", "manifests": [each.to_json() for each in manifests]})
        tell({"kind": "wrote", "path": os.path.normpath(path), "line": script_line()})

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if self.guard:
            _check(self.guard, event, args)
        if event == "open":
            path = _path(args[0]) if args[2] & (os.O_WRONLY | os.O_RDWR) else None
            if path and path.endswith(SUFFIXES):
                self.wrote(path)
        elif event == "os.mkdir":
            if (path := _path(args[0], args[2])) and not os.path.lexists(path):
                tell({"kind": "made", "folder": os.path.normpath(path)})
        elif event == "os.rename":
            source, target = _path(args[0], args[2]), _path(args[1], args[3])
            if source and target and os.path.isdir(source):
                source, target = os.path.normpath(source), os.path.normpath(target)
                tell({"kind": "moved", "source": source, "target": target})
            elif target and target.endswith(SUFFIXES):
                self.wrote(target)
        elif event in ("subprocess.Popen", "os.system"):
            self._ran(args[0] if event == "os.system" else args[1])

    def _ran(self, command: Any) -> None:
        """Another program, such as zero_to_fp32.py, may write to any path that it is given."""
        parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
        words = [os.fsdecode(part) for part in parts]
        try:
            words += shlex.split(words[-1])
        except ValueError:
            words += words[-1].split()
        paths = [os.path.abspath(word.rpartition("=")[2]) for word in words]
        if new := [path for path in paths if not os.path.lexists(path)]:
            tell({"kind": "ran", "paths": new, "line": script_line()})


def install(plan: Plan) -> None:
    watch = Watch(plan)
    patching.edit("watch-files")(lambda *_: sys.addaudithook(watch.audit))
    engines.on_built(watch.engine)

    @patching.wrap("watch-saves")
    def saving(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        target, _ = take_first(args[1:], dict(kwargs), "f" if "f" in kwargs else "filename")
        if watch.guard and (path := _path(target)):
            watch.guard.write(path)
        watch.wrote(_path(target) or _path(getattr(target, "name", None)))
        return wrapped(*args, **kwargs)
