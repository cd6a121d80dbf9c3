"""Build a wheel from source as its project would, without writing to the user's folder."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from pytest_zero3.stacks import uv
from pytest_zero3.stacks.cache import Cache, digest
from pytest_zero3.stacks.git import GitError, git
from pytest_zero3.stacks.spec import BuildError

PROJECT_FILES = ("pyproject.toml", "setup.py")


def build(key: str, fetch: Callable[[Path], Path], cache: Cache) -> Path:
    """The wheel cached under `key`. `fetch` fills a new folder and returns what to build in it."""

    def make(draft: Path) -> None:
        source = fetch(draft.with_name("source"))
        options = ("--wheel", "--no-sources", "--python", sys.executable, "--out-dir", str(draft))
        uv.run("build", *options, source, cwd=draft.parent)

    return next(cache.entry("wheels", digest(key, sys.version), make).glob("*.whl"))


def from_path(path: Path, cache: Cache) -> Path:
    """The wheel of a checkout as it is now, uncommitted work included, or of an archive."""
    if path.is_dir():
        return _from_folder(path, cache)
    if path.suffix == ".whl":
        copy = cache.entry("wheels", digest(path.name, _hash(path)), lambda d: shutil.copy(path, d))
        return copy / path.name
    return build(_hash(path), lambda _: path, cache)


def _from_folder(folder: Path, cache: Cache) -> Path:
    if not any((folder / name).is_file() for name in PROJECT_FILES):
        raise BuildError(f"{folder} has no pyproject.toml or setup.py; give a project's top folder")
    top, head, names = _list_files(folder, cache)

    def fetch(copy: Path) -> Path:
        if head:
            # With its history, from which some projects take their version.
            git(top, "clone", "--quiet", "--shared", "--no-checkout", top, copy)
            git(copy, "reset", "--quiet", head)
        for name in names:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(top / name, copy / name, follow_symlinks=not (top / name).is_dir())
        return copy / folder.relative_to(top)

    content = {name: _hash(top / name) for name in names}
    return build(digest(head, folder.relative_to(top), content), fetch, cache)


def _list_files(folder: Path, cache: Cache) -> tuple[Path, str | None, list[str]]:
    """The repository around `folder`, its commit and the files that git does not ignore."""
    try:
        top = Path(git(folder, "rev-parse", "--show-toplevel"))
        head = git(top, "rev-parse", "HEAD")
        listed = git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    except GitError:
        return folder, None, _walk(folder, folder, cache)
    paths = {top / name for name in listed.split("\0") if name}
    if not any(folder / name in paths for name in PROJECT_FILES):
        return folder, None, _walk(folder, folder, cache)
    names = []
    for path in sorted(paths):
        if path.is_relative_to(cache.root):
            continue
        if path.is_dir() and not path.is_symlink():
            names += _walk(path, top, cache)  # a submodule
        elif path.exists():
            names.append(str(path.relative_to(top)))
    return top, head, names


def _walk(folder: Path, top: Path, cache: Cache) -> list[str]:
    """The files in `folder`, less environments and what an earlier build left."""
    names = []
    for parent, folders, files in os.walk(folder):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and not name.endswith((".egg-info", "__pycache__"))
            and here / name not in (folder / "build", folder / "dist", cache.root)
            and not (here / name / "pyvenv.cfg").exists()
        ]
        paths = [here / name for name in files if name != ".git"]
        links = [here / name for name in folders if (here / name).is_symlink()]
        names += [str(path.relative_to(top)) for path in (*filter(Path.is_file, paths), *links)]
    return sorted(names)


def _hash(path: Path) -> str:
    if path.is_dir():
        return os.readlink(path)
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum.update(block)
    return checksum.hexdigest()
