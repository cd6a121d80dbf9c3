"""Runs a checkout and its merge base on one stack. The user's clone is only read."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import parse_wheel_filename

from pytest_zero3.bisect.repository import Commit, Repository
from pytest_zero3.bisect.subjects import Tests
from pytest_zero3.change import sorting
from pytest_zero3.change.sorting import ChangeResult, Effect, SortedTest
from pytest_zero3.errors import Zero3Error
from pytest_zero3.matrix import results
from pytest_zero3.matrix import run as matrix
from pytest_zero3.matrix.results import StackResult
from pytest_zero3.output.console import Console
from pytest_zero3.output.text import command_line, plain, plural
from pytest_zero3.stacks import layout
from pytest_zero3.stacks.cache import Cache, digest
from pytest_zero3.stacks.environment import Builder
from pytest_zero3.stacks.spec import BuildError, Override, Stack

#: These change what a run does without being among its arguments.
_VARIABLES = ("PYTEST_ADDOPTS", "CUDA_VISIBLE_DEVICES", "PYTHONHASHSEED")


@dataclass(frozen=True)
class Change:
    """The checkout among some overrides, and where it branched off."""

    overrides: Sequence[Override]
    checkout: Override
    repository: Repository
    head: str
    base: Commit

    @classmethod
    def find(cls, overrides: Sequence[Override], revision: str, cache: Cache) -> Change:
        folders = [
            each for each in overrides if isinstance(each.target, Path) and each.target.is_dir()
        ]
        if len(folders) != 1:
            raise Zero3Error(
                f"--against judges one checkout, and {len(folders) or 'none'} "
                f"{'were' if folders else 'was'} given; add one, as in --with ./peft"
            )
        repository = Repository(folders[0].text, cache, option="--with")
        head, other = repository.resolve("HEAD"), repository.resolve(revision)
        if not (head and other):
            raise Zero3Error(
                f"--against {plain(revision)}: {folders[0].text} has no such revision; fetch it"
            )
        if not (bases := repository.merge_bases(head, other)):
            raise Zero3Error(f"--against {plain(revision)}: it shares no history with the checkout")
        return cls(overrides, folders[0], repository, head, repository.commit(bases[0]))


@dataclass
class Judge:
    change: Change
    builder: Builder
    args: Sequence[str]
    console: Console
    echo: bool = False

    def judge(self, stack: Stack) -> tuple[ChangeResult, list[StackResult]]:
        """The verdict, and the two runs that it rests on."""
        verdict = ChangeResult(stack.name, self.change.base.sha)
        self.console.subject = f"{stack.name}, the base"
        try:
            wheel = self.change.repository.wheel(self.change.base, self.builder.cache, self.console)
        except BuildError as error:
            return replace(verdict, problem=f"the base does not build: {error}"), []
        package = parse_wheel_filename(wheel.name)[0]
        old = Override(f"{package}@{self.change.base.short}", wheel)
        at_base = [old if each is self.change.checkout else each for each in self.change.overrides]

        before, verdict.is_base_cached = self._remembered(stack, at_base)
        if before.problem:
            return replace(verdict, problem=f"at the base, {before.problem}"), [before]
        self.console.subject = f"{stack.name}, the change"
        after = self._run(stack, self.change.overrides, self.args)
        verdict.problem = after.problem
        if not after.problem and package not in after.imported | before.imported:
            verdict.problem = f"the tests never import {package}; choose tests that use it"
        if after.tests:
            found = list(sorting.differences(before.tests, after.tests))
            found = [
                each for each in found if not (after.problem and each.effect is Effect.NOT_RUN)
            ]
            found = self._repeated(
                stack, found, [(self.change.overrides, after), (at_base, before)]
            )
            verdict.differences = [
                self._with_commands(each, stack, package, after) for each in found
            ]
            told = {each.nodeid for each in found}
            verdict.passing = sum(
                sorting.outcome_of(test).status == "passed" and test["nodeid"] not in told
                for test in after.tests
            )
        return verdict, [before, after]

    def _run(self, stack: Stack, overrides: Sequence[Override], args: Sequence[str]) -> StackResult:
        return matrix.run_stack(self.builder, stack, overrides, args, self.console, self.echo)

    def _remembered(self, stack: Stack, overrides: Sequence[Override]) -> tuple[StackResult, bool]:
        """The base's results, and whether they are those of an earlier run."""
        try:
            root = self.builder.build(stack, overrides).root
        except BuildError:  # The run says why.
            return self._run(stack, overrides, self.args), False
        sources = sorted([*layout.PACKAGE.rglob("*.py"), *layout.PACKAGE.rglob("*.toml")])
        key = digest(
            (root, stack.name, stack.select, Tests(self.args).fingerprint()),
            [file.read_text(encoding="utf-8") for file in sources],
            [os.environ.get(name) for name in _VARIABLES],
        )
        cache, name = self.builder.cache, "results.json"
        if (file := cache.root / "bases" / key / name).exists():
            return results.load(file)[0], True
        result = self._run(stack, overrides, self.args)
        if not result.problem:
            cache.entry(
                "bases", key, lambda draft: (draft / name).write_text(results.to_json([result]))
            )
        return result, False

    def _repeated(
        self,
        stack: Stack,
        found: list[SortedTest],
        sides: list[tuple[Sequence[Override], StackResult]],
    ) -> list[SortedTest]:
        """Run what changed once more on each side. What does not repeat on both is flaky."""
        changed = {each.nodeid for each in found if each.effect in (Effect.BROKEN, Effect.FIXED)}
        steady = set(changed)
        for overrides, first in sides:
            if not (tests := [test for test in first.tests if test["nodeid"] in steady]):
                continue
            self.console.subject = f"{stack.name}, {plural(len(tests), 'test')} again"
            again = sorting.by_id(
                self._run(stack, overrides, matrix.selecting(self.args, tests)).tests
            )
            # A run that gave no outcome is no evidence that the first was luck.
            steady -= {
                test["nodeid"]
                for test in tests
                if test["nodeid"] in again and not sorting.is_same(test, again[test["nodeid"]])
            }
        flaky = changed - steady
        return [
            replace(each, effect=Effect.FLAKY) if each.nodeid in flaky else each for each in found
        ]

    def _with_commands(
        self, found: SortedTest, stack: Stack, package: str, after: StackResult
    ) -> SortedTest:
        if found.effect is not Effect.BROKEN:
            return found
        test, change = sorting.by_id(after.tests)[found.nodeid], self.change
        if change.head == change.base.sha:  # All of the change is uncommitted.
            return replace(found, reproduce=test["command"])
        words = ["zero3", "bisect", package, "--repo", change.checkout.text]
        words += ["--good", change.base.sha[:12], "--bad", change.head[:12]]
        words += ["--stack", stack.file_argument or stack.name]
        for each in change.overrides:
            words += [] if each is change.checkout else ["--with", each.text]
        command = command_line([*words, "--", *matrix.selecting(self.args, [test])])
        # A bisect needs a base that passes.
        is_new = found.before.status == "passed"
        return replace(found, reproduce=test["command"], bisect=command if is_new else None)
