"""A git history. The user's clone is only read: commits are checked out in clones of ours."""

from __future__ import annotations

import datetime
import re
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.console import Console
from pytest_zero3.output.text import plain
from pytest_zero3.stacks import wheels
from pytest_zero3.stacks.cache import Cache, digest
from pytest_zero3.stacks.git import GitError, git
from pytest_zero3.stacks.spec import BuildError

_MERGED = re.compile(r"^Merge pull request #(\d+)")
_SQUASHED = re.compile(r"\(#(\d+)\)\s*$")
#: How long after a patch branch the main line may get the same change.
_PORTING_TIME = datetime.timedelta(days=30)


@dataclass(frozen=True)
class Commit:
    sha: str
    subject: str
    author: str
    author_date: datetime.datetime
    commit_date: datetime.datetime

    @property
    def short(self) -> str:
        return self.sha[:9]


class Repository:
    def __init__(
        self, location: str, cache: Cache, subdirectory: str | None = None, option: str = "--repo"
    ) -> None:
        """``option`` is the one by which the user named it."""
        self.location = plain(location)
        path = Path(location).expanduser()
        try:
            if path.exists():
                self._folder = path.resolve()
            elif re.match(r"[\w+]+://|[\w.-]+@[\w.-]+:", location):
                self._folder = _download(location, cache)
            else:
                raise Zero3Error(f"{option} {self.location}: no such folder; give a clone or a URL")
            self._objects = self._folder / self._git("rev-parse", "--git-common-dir")
            #: Where the project is in the repository, which `location` may already point into.
            self.prefix = Path(self._git("rev-parse", "--show-prefix"), subdirectory or "")
        except GitError as error:
            raise Zero3Error(f"{option} {self.location}: {plain(str(error))}") from None
        if self.prefix.is_absolute() or ".." in self.prefix.parts:
            raise Zero3Error(f"--subdirectory {subdirectory}: give a path below the repository")
        if self._git("rev-parse", "--is-shallow-repository") == "true":
            raise Zero3Error(f"{option} {self.location} is shallow; run: git fetch --unshallow")
        if self._try("config", "--get-regexp", r"remote\..*\.promisor"):
            raise Zero3Error(f"{option} {self.location} is a partial clone; give its URL instead")

    def _git(self, *args: str) -> str:
        return git(self._folder, *args)

    def _try(self, *args: str) -> str | None:
        try:
            return self._git(*args)
        except GitError:
            return None

    def resolve(self, revision: str) -> str | None:
        return self._try("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")

    def tagged(self, package: str, version: Version) -> str | None:
        """The commit of a release, tagged like ``v1.2.0``, ``1.2`` or ``name-1.2.0``."""
        for tag in self._git("for-each-ref", "--format=%(refname:strip=2)", "refs/tags").split():
            match = re.fullmatch(r"(?:(.*?)[-_/@])??(v?\d+\.\d.*|v?\d+)", tag)
            if match and canonicalize_name(match[1] or package) in (package, "release", "rel"):
                try:
                    if Version(match[2]) == version:
                        return self.resolve(f"refs/tags/{tag}")
                except InvalidVersion:
                    continue
        return None

    def commit(self, sha: str) -> Commit:
        return self._log("-1", sha)[0]

    def _log(self, *args: str) -> list[Commit]:
        form = "--format=%H%x00%s%x00%an%x00%ai%x00%ci"
        lines = self._git("log", "--no-show-signature", "--encoding=UTF-8", form, *args, "--")
        rows = [line.split("\0") for line in lines.split("\n") if line]
        return [Commit(row[0], row[1], row[2], _time(row[3]), _time(row[4])) for row in rows]

    def merge_bases(self, one: str, other: str) -> list[str]:
        return (self._try("merge-base", "--all", one, other) or "").split()

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self._try("merge-base", "--is-ancestor", older, newer) is not None

    def between(self, older: str, newer: str) -> dict[str, list[str]]:
        """The commits that only `newer` has, with their parents. Parents come first."""
        lines = self._git("rev-list", "--topo-order", "--reverse", "--parents", newer, f"^{older}")
        return {sha: parents for sha, *parents in map(str.split, lines.splitlines())}

    def pull_request(self, commit: Commit, tip: str) -> int | None:
        """Find a commit's pull request, in its subject or the merge that brought it into `tip`."""
        if match := _MERGED.search(commit.subject) or _SQUASHED.search(commit.subject):
            return int(match[1])
        span = f"{commit.sha}..{tip}"
        for merge in self._log("--merges", "--ancestry-path", "--topo-order", "--reverse", span):
            match = _MERGED.search(merge.subject) or _SQUASHED.search(merge.subject)
            if match and not self.is_ancestor(commit.sha, f"{merge.sha}^"):
                return int(match[1])
        return None

    def main_line(self) -> str | None:
        """The tip of the default branch, whatever is checked out."""
        return next(
            filter(None, map(self.resolve, ("origin/HEAD", "main", "master", "HEAD"))), None
        )

    def original_of(self, commit: Commit, tip: str) -> Commit | None:
        """For a commit on a patch branch, the one in the history of `tip` that it was taken from.

        Its subject and hash tell nothing, and it may have been squashed with a version bump. So the
        original is a commit all of whose files are edited in just the same way by `commit`.
        """
        if self.is_ancestor(commit.sha, tip):
            return None
        edits = self._edits("-1", commit.sha)[commit.sha]
        until = (commit.commit_date + _PORTING_TIME).isoformat()
        others = self._edits("--no-merges", f"--until={until}", f"{commit.sha}..{tip}")
        originals = [sha for sha, theirs in others.items() if theirs and theirs <= edits]
        return self.commit(max(originals, key=lambda sha: len(others[sha]))) if originals else None

    def _edits(self, *args: str) -> dict[str, set[str]]:
        """For each commit, each file's name and changed lines, without their line numbers."""
        plainly = ("--no-show-signature", "--no-color", "--no-ext-diff", "--no-textconv")
        text = self._git("log", *plainly, "--patch", "--unified=0", "--format=%x00%H", *args, "--")
        edits = {}
        for entry in ("\n" + text).split("\n\0")[1:]:
            sha, *files = entry.split("\ndiff --git ")
            edits[sha.strip()] = {re.sub(r"\n(@@|index) .*", "", file).strip() for file in files}
        return edits

    def web_address(self) -> str | None:
        """The repository's page on GitHub. In a fork, that is the page of ``upstream``."""
        for remote in ("upstream", "origin"):
            url = self._try("config", "--get", f"remote.{remote}.url") or ""
            if match := re.search(r"[/@]github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", url):
                return f"https://github.com/{match[1]}"
        return None

    def wheel(self, commit: Commit, cache: Cache, console: Console) -> Path:
        """Build the project as it was at a commit."""

        def fetch(folder: Path) -> Path:
            console.status("building")
            project = self.check_out(commit.sha, folder) / self.prefix
            if not any((project / name).is_file() for name in wheels.PROJECT_FILES):
                raise BuildError(f"it has no {self.prefix / 'pyproject.toml'} or setup.py")
            return project

        return wheels.build(digest(commit.sha, self.prefix), fetch, cache)

    def check_out(self, sha: str, folder: Path) -> Path:
        """Check a commit out as a clone, since some projects read their version from tags."""
        git(folder.parent, "clone", "--quiet", "--shared", "--no-checkout", self._objects, folder)
        git(folder, "checkout", "--quiet", "--detach", sha)
        if (folder / ".gitmodules").exists():
            if origin := self._try("config", "--get", "remote.origin.url"):
                git(folder, "config", "remote.origin.url", origin)
            git(folder, "submodule", "--quiet", "update", "--init", "--recursive")
        return folder


def _time(text: str) -> datetime.datetime:
    return datetime.datetime.strptime(text, "%Y-%m-%d %H:%M:%S %z")


def _download(url: str, cache: Cache) -> Path:
    folder = cache.entry(
        "repositories", digest(url), lambda draft: git(draft, "clone", "--bare", "--", url, ".")
    )
    with FileLock(f"{folder}.lock"):
        git(folder, "fetch", "--quiet", "--force", "--tags", "origin", "refs/heads/*:refs/heads/*")
    return folder
