"""Turn ``--good`` and ``--bad`` into releases or commits, and refuse what cannot be searched."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from pytest_zero3.bisect.repository import Commit, Repository
from pytest_zero3.errors import Zero3Error
from pytest_zero3.stacks import index
from pytest_zero3.stacks.spec import BuildError

Candidate = Version | Commit


def name_of(candidate: Candidate) -> str:
    return candidate.short if isinstance(candidate, Commit) else str(candidate)


def id_of(candidate: Candidate) -> str:
    return candidate.sha if isinstance(candidate, Commit) else str(candidate)


@dataclass(frozen=True)
class Ends:
    """The two ends of a search. Both are releases, or both are commits."""

    good: Candidate
    bad: Candidate
    #: For releases: all from the older end to the newer. Pre-releases count only as ends.
    releases: tuple[Version, ...] = ()


def read_ends(package: str, good: str, bad: str, repository: Repository | None) -> Ends:
    texts = {"--good": good.strip(), "--bad": bad.strip()}
    if repository is None:
        return _releases(package, *(_release(package, *item) for item in texts.items()))

    commits = [_commit(package, repository, *item) for item in texts.items()]
    if commits[0] == commits[1]:
        raise Zero3Error(f"--good and --bad are both the commit {commits[0][:9]}; change one")
    if not repository.merge_bases(*commits):
        raise Zero3Error(
            f"{good} and {bad} have unrelated histories in {repository.location}; "
            "choose ends with a common ancestor"
        )
    versions = [v for text in texts.values() if text[:1].isdigit() and (v := _version(text))]
    if len(versions) == 2 and all(repository.tagged(package, version) for version in versions):
        published = {release.version: release.version for release in index.releases(package)}
        if all(version in published for version in versions):
            return _releases(package, *(published[version] for version in versions))
    return Ends(repository.commit(commits[0]), repository.commit(commits[1]))


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _release(package: str, option: str, text: str) -> Version:
    if not (version := _version(text)):
        raise Zero3Error(f"{option} {text} is not a version; for git revisions, add --repo")
    try:
        return index.earliest(Requirement(f"{package}=={version}")).version
    except BuildError as error:
        raise Zero3Error(f"{option} {text}: {error}") from None


def _releases(package: str, good: Version, bad: Version) -> Ends:
    if good == bad:
        raise Zero3Error(f"--good and --bad are both {good}; change one")
    older, newer = sorted([good, bad])
    known = [release.version for release in index.releases(package)]
    inside = [version for version in known if older < version < newer and not version.is_prerelease]
    return Ends(good, bad, (older, *inside, newer))


def _commit(package: str, repository: Repository, option: str, text: str) -> str:
    version = _version(text)
    tagged = repository.tagged(package, version) if version else None
    # A version means its release, even where a branch has the same name.
    if sha := (tagged if text[:1].isdigit() else None) or repository.resolve(text) or tagged:
        return sha
    what = "tag for that version" if version else "such revision"
    raise Zero3Error(
        f"{option} {text}: {repository.location} has no {what}; check it, or run: git fetch --tags"
    )
