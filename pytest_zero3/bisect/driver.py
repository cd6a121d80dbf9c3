"""Narrow from the ends to a release, and from there to a commit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from packaging.version import Version

from pytest_zero3.bisect.classifier import Classify
from pytest_zero3.bisect.ends import Candidate, Ends
from pytest_zero3.bisect.repository import Commit, Repository
from pytest_zero3.bisect.result import BisectResult, Boundary, Suspect
from pytest_zero3.bisect.search import Node, Search

_OPPOSITE = {"good": "bad", "bad": "good"}


class Driver:
    """Fills in a `BisectResult`, once the ends have been checked."""

    def __init__(
        self,
        result: BisectResult,
        verdict: Classify,
        repository: Repository | None,
        max_unknown: int,
    ) -> None:
        self._result, self._verdict = result, verdict
        self._repository, self._max_unknown = repository, max_unknown

    def run(self, ends: Ends) -> None:
        good, bad = ends.good, ends.bad
        if isinstance(good, Commit) and isinstance(bad, Commit):
            first = "bad" if good.commit_date <= bad.commit_date else "good"
            self._commits({"good": good.sha, "bad": bad.sha}, first)
            return
        releases = ends.releases
        first = "bad" if releases[0] == good else "good"
        verdicts = {releases[0]: _OPPOSITE[first], releases[-1]: first}
        search = Search.over_line(releases[1:])
        verdicts.update(self._narrow(search, first, lambda version: version))
        self._result.release = self._boundary(first, [Suspect(str(v)) for v in search.suspects])
        if self._repository:
            self._between_tags(self._repository, verdicts, first)

    def _narrow(
        self, search: Search[Node], first: str, candidate: Callable[[Node], Candidate]
    ) -> dict[Node, str]:
        verdicts: dict[Node, str] = {}
        streak = 0
        while (node := search.pick()) is not None:
            if streak >= self._max_unknown:
                self._result.notes.append(
                    f"The search stopped after {streak} unknown probes in a row; "
                    "a higher --max-unknown may narrow the range."
                )
                break
            verdicts[node] = verdict = self._verdict(candidate(node), search.steps_left - 1)
            search.record(node, None if verdict == "unknown" else verdict == first)
            streak = streak + 1 if verdict == "unknown" else 0
        return verdicts

    def _boundary(self, first: str, suspects: list[Suspect]) -> Boundary:
        self._result.conclusive = len(suspects) == 1
        return Boundary(first, suspects[0] if self._result.conclusive else None, suspects)

    def _between_tags(
        self, repository: Repository, verdicts: dict[Version, str], first: str
    ) -> None:
        """Search the commits between the closest good and bad releases that have tags."""
        package = self._result.package
        tags = {v: sha for v in verdicts if (sha := repository.tagged(package, v))}
        chosen = {
            _OPPOSITE[first]: max(v for v in tags if verdicts[v] == _OPPOSITE[first]),
            first: min(v for v in tags if verdicts[v] == first),
        }
        ends = {verdict: tags[version] for verdict, version in chosen.items()}
        if ends["good"] == ends["bad"] or not repository.merge_bases(*ends.values()):
            self._give_up(f"No history leads from the tag of {min(chosen.values())} to the next.")
            return
        graph = self._commits(ends, first)
        boundary = self._result.commit
        assert boundary

        # A tag is taken to behave as its release did, until the answer rests on that.
        leans_on = {sha for s in boundary.suspects for sha in [s.id, *graph[s.id]]}
        if leans_on - graph.keys():
            leans_on.add(ends[_OPPOSITE[boundary.first]])
        for expected, sha in ends.items():
            verdict = self._verdict(repository.commit(sha)) if sha in leans_on else expected
            if verdict != expected:
                self._give_up(
                    f"The release {chosen[expected]} is {expected}, but its tag, built from "
                    f"source, is {verdict}. So no commit can be named."
                )
                return

    def _give_up(self, note: str) -> None:
        self._result.notes.append(note)
        self._result.commit = self._result.same_change = None
        self._result.conclusive = False

    def _commits(self, ends: dict[str, str], first: str) -> dict[str, list[str]]:
        """Search the commits between the ends, and return the graph that was searched.

        `first` is the label of the end that seems newer. The history overrides it if they disagree.
        """
        repository = self._repository
        assert repository
        bases = repository.merge_bases(*ends.values())
        untestable = []
        if bases in ([ends["good"]], [ends["bad"]]):
            first = "bad" if bases == [ends["good"]] else "good"
        else:
            # The ends are on two branches. The change is on the one that differs from the fork.
            forks = {base: self._verdict(repository.commit(base)) for base in bases}
            if like_newer := [base for base in bases if forks[base] == first]:
                self._result.notes.append(
                    f"The ends are on different branches, and their fork {like_newer[0][:9]} is "
                    f"already {first}. So the branch of the {_OPPOSITE[first]} end was searched."
                )
                ends = {**ends, first: like_newer[0]}
                first = _OPPOSITE[first]
            else:
                untestable = [base for base in bases if forks[base] == "unknown"]
        graph: dict[str, list[str]] = {base: [] for base in untestable}
        graph.update(repository.between(ends[_OPPOSITE[first]], ends[first]))
        search = Search(graph)
        for base in untestable:
            search.record(base, None)
        self._narrow(search, first, repository.commit)
        if set(untestable) & set(search.suspects):
            self._result.notes.append(
                "The fork of the ends is unknown, so the change may also be on the other branch."
            )
        self._result.commit = self._boundary(
            first, _describe(repository, search.suspects, ends[first])
        )
        if (found := self._result.commit.found) and (tip := repository.main_line()):
            original = repository.original_of(repository.commit(found.id), tip)
            self._result.same_change = (
                _describe(repository, [original.sha], tip)[0] if original else None
            )
        return graph


def _describe(repository: Repository, shas: Sequence[str], tip: str) -> list[Suspect]:
    web = repository.web_address()
    suspects = []
    for commit in map(repository.commit, shas):
        number = repository.pull_request(commit, tip)
        suspects.append(
            Suspect(
                id=commit.sha,
                subject=commit.subject,
                author=commit.author,
                author_date=commit.author_date.isoformat(),
                url=f"{web}/commit/{commit.sha}" if web else None,
                pull_request=number,
                pull_request_url=f"{web}/pull/{number}" if web and number else None,
            )
        )
    return suspects
