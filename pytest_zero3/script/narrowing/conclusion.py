"""Which faults are narrowed down, in what order, and the words for what the trials showed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from packaging.utils import canonicalize_name
from packaging.version import Version

from pytest_zero3.frames import is_users
from pytest_zero3.output.status import Status
from pytest_zero3.output.text import plural
from pytest_zero3.script.advice.cause import OR_A_LIBRARY
from pytest_zero3.script.advice.saves import NOT_THE_SCRIPT, OUT_OF_STEP
from pytest_zero3.script.diagnosis import ALSO_WITHOUT_ZERO, is_in_set_up, needs_own_code
from pytest_zero3.script.later import releases_after, releases_before
from pytest_zero3.script.launch import Launch
from pytest_zero3.script.limits import CORE, UNUSABLE
from pytest_zero3.script.narrowing import backports, search
from pytest_zero3.script.narrowing.search import Answer
from pytest_zero3.script.narrowing.trials import Backport, Stop, Trials, in_short
from pytest_zero3.script.plan import IN_MODEL
from pytest_zero3.script.run import ScriptRun
from pytest_zero3.script.written import out_of_the_way
from pytest_zero3.stacks.cache import Cache
from pytest_zero3.stacks.environment import Builder, Environment
from pytest_zero3.stacks.spec import NetworkError
from pytest_zero3.weights.findings import has_error
from pytest_zero3.world.launcher import Launcher
from pytest_zero3.world.messages import Chose

_UNTIE = "set tie_word_embeddings=False, and copy the embeddings into the head"
_MODULE = re.compile(r"-packages/(\w+)/")
_OF_MODELS = "/transformers/models/"
_PACKAGES = {"swift": "ms-swift"}
#: So many libraries are searched before the settings, whose trials need no build.
_LIKELY = 2
#: A fault that is still in the newest release is looked for in so many before the report's.
_EARLIER = 12
#: More lines than this that each take a wrong size are no cause that a person can read.
_MOST_SIZES = 4
#: Others depend on these, so that a run without them often fails in another way.
_ENTANGLED = {
    *("bf16", "fp16", "optimizer", "scheduler", "stage", "dtype", "torch_dtype"),
    *("gradient_accumulation_steps", "save_strategy", "eval_strategy", "evaluation_strategy"),
}


def is_open(run: ScriptRun, is_posted: bool | None = None) -> bool:
    """Whether it is a fault that neither a known bug nor a line of the script accounts for.

    A crash in setting DeepSpeed up is no verdict, nor is a library's at every stage, and yet their
    causes are wanted. Where the report shows an error, the latter's is wanted only if it
    ``is_posted``, and then so is that of the script's own crash, or of one that a stand-in may
    have caused.
    """
    launch, failure = run.launch, run.verdict.failure
    if failure and is_in_set_up(failure):
        return not failure.is_explained or OR_A_LIBRARY in failure.cause
    if failure and failure.excuse == ALSO_WITHOUT_ZERO:
        is_of_library = not (_is_scripts_own(failure.stack) or needs_own_code(failure, run.traits))
        return is_of_library if is_posted is None else is_posted
    if run.verdict.status != Status.FAULT or run.has_known_bug:
        return False
    if run.verdict.otherwise:
        return True
    if failure:
        is_own = failure.is_own_mistake or _is_scripts_own(failure.stack)
        return not (failure.is_explained and is_own)
    findings = (found for each in launch.saved for found in each.findings)
    actions = {"loaded", "resized", "restored"}
    if any(each.action == "restored" for each in launch.loaded):
        actions.add("changed")  # load_checkpoint may have set them, and not the script.
    loads = (each for each in launch.loaded if each.action in actions)
    is_load = any(has_error(each.findings) for each in loads)
    return is_load or any(
        f.fix.startswith(NOT_THE_SCRIPT) or f.cause == OUT_OF_STEP for f in findings
    )


def _is_scripts_own(stack: Sequence[Sequence[object]]) -> bool:
    """Whether no library but torch lies between the script and the exception."""
    files = (str(frame[0]) for frame in reversed(stack))
    return is_users(next((f for f in files if not re.search("/(torch|pytest_zero3)/", f)), "<"))


def _suspects(run: ScriptRun) -> list[str]:
    """The libraries that ran: those in the traceback from the inside out, then the others.

    A model's own code mostly fails for what its caller did, so its frames come last.
    """
    stack = run.verdict.failure.stack if run.verdict.failure else ()
    files = sorted((frame[0] for frame in reversed(stack)), key=lambda file: _OF_MODELS in file)
    modules = [found[1] for file in files if (found := _MODULE.search(file))]
    farewells = (each.farewell for each in run.job.ranks if each.farewell)
    imported = {name for each in farewells for name in each["imported"]}
    builders = [name for engine in run.engines for name in engine["builders"]]
    modules += ["deepspeed", *sorted(imported & {"peft", "transformers"}, reverse=True), *builders]
    launch = run.script.launch
    project = {_library_of(launch.argv[0].partition(".")[0])} if launch.is_module else set()
    # A project that was installed mostly fails for its own use of the libraries.
    names = sorted(dict.fromkeys(map(_library_of, modules)), key=lambda n: n not in project - CORE)
    return [name for name in names if name in (CORE | project) - UNUSABLE]


def _library_of(module: str) -> str:
    return canonicalize_name(_PACKAGES.get(module, module))


def narrow(
    launcher: Launcher,
    run: ScriptRun,
    launch_in: Callable[[Environment], Launch],
    seconds: float,
    say: Callable[[str], None],
) -> str:
    """``launch_in`` reads the posted command in another stack. No trial starts past the time."""
    with Cache() as cache, out_of_the_way(run.made):
        trials = Trials(launcher, run, Builder(cache), launch_in, seconds, say)
        return _Narrowing(run, trials).conclude()


class _Narrowing:
    """Makes the trials, the most telling first, so that any time limit leaves an answer."""

    def __init__(self, run: ScriptRun, trials: Trials) -> None:
        self._trials = trials
        stack = run.script.environment
        self._used = stack.versions if stack else {}
        self._later: dict[str, list[str]] = {}
        with contextlib.suppress(NetworkError):  # The settings can still be tried.
            for name in filter(self._used.get, _suspects(run)):
                self._later[name] = releases_after(name, Version(self._used[name]))
        events = (each for each in run.job.events() if each["kind"] == "chose")
        failure = run.verdict.failure
        is_explained = failure and failure.is_explained and not is_in_set_up(failure)
        self._chosen = {} if is_explained else {each["name"]: each for each in events}
        self._needed: list[Chose] = []
        self._measured = {
            e["name"]: e["source"] for e in run.job.events() if e["kind"] == "measured"
        }
        self._misled: list[str] = []
        self._stack = failure.stack if failure else ()
        #: No release is likely to mend such a crash.
        self._is_own = bool(self._stack) and _is_scripts_own(self._stack)
        #: A library, its last release without the fault, and whether the next one has it.
        self._before: tuple[str, str, bool] | None = None
        self._mending: tuple[Backport, list[str]] | None = None

    def conclude(self) -> str:
        """Paragraph for the output. It is empty where there was nothing to try."""
        ending = []
        try:
            self._find_sizes()
            libraries = sorted(self._later, key=lambda name: not self._is_misled(name))
            first = libraries[: 0 if self._is_own and not self._misled else _LIKELY]
            is_found = any(map(self._find_release, first))
            is_found = is_found or (bool(self._stack) and any(map(self._find_earlier, first[:1])))
            for names in (self._chosen.keys() - _ENTANGLED, self._chosen.keys() & _ENTANGLED):
                ordered = [name for name in self._chosen if name in names]
                for name in search.needed(ordered, self._trials.without):
                    self._needed.append(self._chosen[name])
            if not is_found:
                any(map(self._find_release, libraries[len(first) :]))
        except Stop as stop:
            ending.append(str(stop))
        if not ((count := self._trials.count) or ending):
            return ""
        lines = [*self._found(), *self._ruled_out(), *ending] or ["No change gave an answer."]
        fewer = f" on {self._trials.size} ranks" if self._trials.is_smaller else ""
        return "\n  ".join([f"narrowed down in {plural(count, 'more run')}{fewer}:", *lines])

    def _find_sizes(self) -> None:
        """Each line whose true size is enough, or else the few that are so together."""
        lines, trial = list(self._measured), self._trials.with_true_sizes
        self._misled += search.needed(lines, trial)
        if lines and not self._misled and trial(lines) is Answer.GONE:
            together = search.enough(lines, trial, _MOST_SIZES)
            self._misled += together if len(together) <= _MOST_SIZES else []

    def _is_misled(self, name: str) -> bool:
        return any(_library_of(line.partition("/")[0]) == name for line in self._misled)

    def _find_release(self, name: str) -> str | None:
        """Where it brings another library's release, and that alone is enough, that one's."""
        good = search.first_good(self._later[name], partial(self._trials.with_release, name))
        for other, version in self._trials.brought_by(name, good).items() if good else ():
            later = self._later.get(other, [])
            if version in later and self._trials.with_release(other, version) is Answer.GONE:
                del self._later[name], later[later.index(version) + 1 :]
                return self._find_release(other)
        if good and not self._misled:
            self._find_functions(name, self._later[name], good)
        return good

    def _find_earlier(self, name: str) -> str | None:
        """A crash that no later release mends may have come in shortly before the report."""
        if self._later[name] and not self._seen(name, Answer.SAME):
            return None
        earlier, trial = list[str](), partial(self._trials.with_release, name)
        with contextlib.suppress(NetworkError):
            earlier = releases_before(name, Version(self._used[name]), _EARLIER)
        if good := search.first_good(earlier, trial):
            bad = self._find_functions(name, earlier, good)
            self._before = name, good, bad == [self._used[name], *earlier][earlier.index(good)]
        return good

    def _find_functions(self, name: str, releases: list[str], good: str) -> str:
        """``releases`` lead away from the report's. Returns the bad one nearest to the good."""
        nearer = releases[: releases.index(good)]
        bad = [self._used[name], *self._seen(name, Answer.SAME, nearer)][-1]
        backport = Backport(name, bad, good)
        self._mending = backport, backports.mending(self._trials, backport, self._stack)
        return bad

    def _seen(self, name: str, outcome: Answer, among: list[str] | None = None) -> list[str]:
        """Without ``among``, of the later releases."""
        outcomes, releases = self._trials.outcomes, self._later[name] if among is None else among
        return [v for v in releases if outcomes.get((f"{name}=={v}", frozenset())) is outcome]

    def _found(self) -> Iterator[str]:
        causes, fixes = [], []
        sequels: list[str] = []
        for name in self._misled:
            causes.append(f"{name} takes the size of a placeholder in `{self._measured[name]}`")
            fixes.append(f"have {name} use parameter.ds_shape")
        for name, releases in self._later.items():
            for good in self._seen(name, Answer.GONE)[:1]:
                bad = [self._used[name], *self._seen(name, Answer.SAME)]
                is_first = [self._used[name], *releases][releases.index(good)] in bad
                forced = self._trials.brought_by(name, good)
                along = f", which brings another {' and '.join(forced)}" if forced else ""
                since = "the first release" if is_first else "a release"
                has_it = f"{name} {self._used[name]} has this fault"
                causes.append(f"{has_it}, and {good} is {since} without it{along}")
                behind = self._trials.fail_later.get(f"{name}=={good}")
                later = " (the run then gets further, and fails there)" if behind else ""
                sequels += [f"With {name} {good}: {in_short(behind)}"] if behind else []
                sequels += behind.cause.splitlines() if behind else []
                fixes.append(f"upgrade {name} to {good}{later}")
        if self._before:
            name, good, is_last = self._before
            which = "the last release" if is_last else "an earlier release"
            causes.append(
                f"{name} {self._used[name]} has this fault, and {good} is {which} without it"
            )
            fixes.append(f"go back to {name} {good}")
        if self._mending and (functions := self._mending[1]):
            backport = self._mending[0]
            listed = " and ".join(each.partition(":")[2] for each in functions)
            causes.append(f"it lies in {listed}")
            sequels.append(f"It is gone from {backport.bad} with this change of {backport.good}:")
            sequels += backports.changes(self._trials, backport, functions)
        for each in self._needed:
            setting = f"{each['name']}={each['value']}" if each["value"] else each["name"]
            causes.append(f"it needs {setting} in {each['place']}")
            is_of_model = each["place"] == IN_MODEL
            fixes.append(_UNTIE if is_of_model else f"leave out {each['name']}")
        if causes:
            yield "cause: " + ";\n         ".join(causes)
            yield "fix:   " + ", or ".join(fixes)
        yield from sequels

    def _ruled_out(self) -> Iterator[str]:
        cleared = [
            f"{name} {bad[-1]}"
            for name in self._later
            if (bad := self._seen(name, Answer.SAME)) and not self._seen(name, Answer.GONE)
        ]
        if cleared:
            yield f"The fault stays with {', and with '.join(cleared)}."
        tried = (n for (_, n), outcome in self._trials.outcomes.items() if outcome is Answer.SAME)
        settings = (names for names in tried if names <= self._chosen.keys())
        if not self._needed and (names := max(settings, key=len, default=None)):
            yield f"It stays without {', '.join(sorted(names))}."
