"""A posted command line: leading variables, a launcher or none, and a script with its arguments."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.script import checkouts, shell

#: The programs that start a script, each with the package that it comes from.
LAUNCHERS = {
    "accelerate": "accelerate",
    "accelerate-launch": "accelerate",
    "deepspeed": "deepspeed",
    "ds": "deepspeed",
    "torchrun": "torch",
    "torch.distributed.launch": "torch",
    "trl": "trl",
    "llamafactory-cli": "llamafactory",
    "lmf": "llamafactory",
    "swift": "ms-swift",
}
#: The same, as ``python -m`` names them.
_MODULES = {
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "llamafactory.cli": "llamafactory-cli",
    "swift.cli.main": "swift",
}
#: Of the subcommands that a program has, those that end in a script.
_SUBCOMMANDS = {
    "accelerate": ("launch",),
    "llamafactory-cli": ("train",),
    "lmf": ("train",),
    "swift": ("sft", "pt", "rlhf"),
}
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*")
_DOTTED = re.compile(r"[A-Za-z_]\w*(\.\w+)+(?<!\.yaml)(?<!\.yml)(?<!\.json)(?<!\.py)")
_SHELLS = ("bash", "sh")
_PREFIXES = ("env", "nohup", "time", "exec")
#: These only choose where the command after their own options runs.
_RUNNERS = re.compile(r"(uv|poetry|pdm|pixi|pipenv|hatch|conda|mamba|micromamba) run\b|srun\b")
_TAKE_A_NAME = ("-n", "--name", "-p", "--prefix", "--python", "--with", "--extra", "--group", "-e")
_SHELL_WORD = re.compile(r"&&?|\|[|&]?|;|[\d&]?>>?(&\d|&|[\w./-]+\.\w+|/dev/null)?")
_RESUMES = re.compile(r"(?mi)^(--)?resume[-_]from[-_]checkpoint[=:\s]+(?!none\b|null\b|false\b)\S")


@dataclass(frozen=True)
class Command:
    #: A launcher's name and its arguments. Without a launcher, the script and its own.
    words: tuple[str, ...]
    variables: dict[str, str] = field(default_factory=dict)
    launcher: str | None = None
    #: Whether the script is given by the name of its module.
    is_module: bool = False
    #: Sentences on how it was taken from a shell script.
    notes: tuple[str, ...] = field(default=(), compare=False)
    #: Where a ``cd`` led before it, at or below the current folder.
    folder: Path = Path()

    @property
    def package(self) -> str | None:
        return LAUNCHERS[self.launcher] if self.launcher else None

    @property
    def module(self) -> str | None:
        """The module that is run in place of a script, as far as the words alone tell."""
        if self.is_module:
            return self.words[0]
        is_flag = {"-m", "--module"}.__contains__
        after = itertools.dropwhile(lambda word: not is_flag(word), self.words)
        return next(filter(_DOTTED.fullmatch, after), None) if self.launcher else None

    def typed(self) -> list[str]:
        return [*(f"{name}={value}" for name, value in self.variables.items()), *self.words]

    def python_files(self, cwd: Path) -> list[Path]:
        """The files of the user's that this may run."""
        names = [word for word in self.words if word.endswith(".py")]
        if not (self.launcher or self.is_module):
            names.insert(0, self.words[0])
        for word in self.words if self.launcher else self.words[:1]:
            if re.fullmatch(r"\w+(\.\w+)*", word):
                names += [word.replace(".", "/") + end for end in (".py", "/__main__.py")]
        return list(filter(os.path.isfile, (cwd / self.folder / n for n in dict.fromkeys(names))))


def split(text: str) -> list[str]:
    """The words of a line that was pasted whole. No shell sees it, so nothing is expanded."""
    try:
        return shlex.split(shell.joined(text).replace("\\\n", " ").strip().removeprefix("$ "))
    except ValueError as error:
        raise Zero3Error(f"the command cannot be split into words: {error}") from None


def parse(given: Sequence[object], cwd: Path, *, tiny: bool = False) -> Command:
    """A ``tiny`` run makes the checkpoint that a command resumes from, so needs none before it."""
    words = [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in given]
    is_whole_line = len(words) == 1 or (words and not _is_one_variable(words[0]))
    if is_whole_line and len(words[0].split()) > 1 and is_command_line(words[0], cwd):
        if not (sign := next(filter(_SHELL_WORD.fullmatch, line := split(words[0])), None)):
            words[:1] = line
        elif words[1:]:
            raise Zero3Error(
                f"the command has {sign!r}, so put its arguments inside the quotes too"
            )
        else:
            lines = shell.lines("the command", words[0], [], {}, cwd)
            return _chosen("the command", _steps(lines, {}, cwd, Path(), ()), cwd, tiny)
    variables, rest = _after_prefixes(words, cwd)
    if not _is_shell(rest):
        return _of_words(rest, variables, cwd)
    if not (script := _shell_script(rest)):
        raise Zero3Error("of a shell, only `bash SCRIPT` can be run; or give the command itself")
    return _chosen(script[0], _steps_of(script, variables, cwd, Path(), ()), cwd, tiny)


def _after_prefixes(given: list[str], cwd: Path) -> tuple[dict[str, str], list[str]]:
    variables, words = {}, list(given)
    while words and not os.path.isfile(cwd / words[0]):
        if assignment := _VARIABLE.fullmatch(words[0]):
            variables[assignment[1]] = assignment[2]
        elif _RUNNERS.match(" ".join(words[:2])) and (starts := _programs(words)):
            del words[1 : starts[0]]
        elif words[0] not in _PREFIXES:
            break
        del words[0]
    return variables, words


def _of_words(words: list[str], variables: dict[str, str], cwd: Path) -> Command:
    if not words:
        raise Zero3Error("name a script, as in: zero3 run --tiny --config ds.json train.py")
    if entry := checkouts.entry_for(words, cwd):
        posted = _of_words(
            [entry[1] if word == entry[0] else word for word in words], variables, cwd
        )
        return replace(
            posted, notes=(f"{entry[0]} is not here, so LLaMA-Factory's release is run",)
        )
    program, is_module = os.path.basename(words[0]), False
    if _PYTHON.fullmatch(program):
        words, is_module = _after_python(words[1:])
        program = _MODULES.get(words[0], "") if is_module else ""
    if program in LAUNCHERS:
        if (allowed := _SUBCOMMANDS.get(program)) and not set(words[1:2]) & set(allowed):
            raise Zero3Error(f"of {program}'s commands, only {', '.join(allowed)} can be run")
        return Command((program, *words[1:]), variables, program)
    if not is_module:
        require_script(words[0], cwd)
    return Command(tuple(words), variables, is_module=is_module)


def _is_shell(words: list[str]) -> bool:
    return bool(words) and (os.path.basename(words[0]) in _SHELLS or words[0].endswith(".sh"))


def _shell_script(words: list[str]) -> list[str]:
    """The script and its arguments, or nothing for such as ``bash -c``."""
    if not words[0].endswith(".sh"):
        words = list(itertools.dropwhile(re.compile(r"-[euxv]+").fullmatch, words[1:]))
    return [] if words and words[0].startswith("-") else words


def _steps_of(
    script: list[str], variables: dict[str, str], cwd: Path, folder: Path, callers: tuple[Path, ...]
) -> Iterator[Command]:
    name, *arguments = script
    lines = shell.lines(name, shell.read(name, cwd / folder), arguments, variables, cwd / folder)
    return _steps(lines, variables, cwd, folder, (*callers, (cwd / folder / name).resolve()))


def _steps(
    lines: list[shell.ShellLine],
    variables: dict[str, str],
    cwd: Path,
    start: Path,
    callers: tuple[Path, ...],
) -> Iterator[Command]:
    """Each program with its words, and those of the shell scripts here that are called."""
    for line in lines:
        folder = line.folder(cwd, start)
        own, words = _after_prefixes(line.words, cwd / folder)
        exported = variables | line.variables | own
        script = _shell_script(words) if _is_shell(words) else []
        file = (cwd / folder / script[0]).resolve() if script else cwd
        if os.path.isfile(file) and file not in callers:
            yield from _steps_of(script, exported, cwd, folder, callers)
        elif words:
            yield Command(tuple(words), exported, folder=folder)


def _chosen(name: str, steps: Iterator[Command], cwd: Path, tiny: bool) -> Command:
    """The first command with a launcher, or else the last that runs a Python script.

    In a ``tiny`` run, the first that resumes comes before the others with a launcher.
    """
    found, refusal = [], ""
    programs: list[str] = []
    for step in steps:
        programs.append(os.path.basename(step.words[0]))
        if _programs(["", step.words[0]]) and not step.words[0].endswith(".sh"):
            try:
                posted = _of_words(list(step.words), step.variables, cwd / step.folder)
                found.append((replace(posted, folder=step.folder), len(programs)))
            except Zero3Error as error:
                refusal = f" ({error})"
    if not found:
        seen = refusal or f" (it would run {', '.join(dict.fromkeys(programs)) or 'nothing'})"
        raise Zero3Error(
            f"{name} reaches no launch command that can be run{seen}; check its arguments and "
            "the files that it looks for, or give the command itself"
        )
    launches = [each for each in found if each[0].launcher]
    resuming = [
        each
        for each in launches
        if tiny and _RESUMES.search(checkouts.settings(each[0].words, cwd / each[0].folder))
    ]
    posted, place = [*resuming, *launches, found[-1]][0]
    where = f", in {posted.folder}" if posted.folder.parts else ""
    notes = [f"from {name}, only this is run{where}: {shlex.join(posted.words)}", *posted.notes]
    if left := dict.fromkeys(programs[: place - 1] + programs[place:]):
        notes.append(f"not run, and taken to print 2 where {name} reads that: {', '.join(left)}")
    return replace(posted, notes=tuple(notes))


def _programs(words: list[str]) -> list[int]:
    """The places of the words that could start a command. An environment may be named swift."""
    return [
        place
        for place, name in enumerate(map(os.path.basename, words))
        if name in LAUNCHERS or _PYTHON.fullmatch(name) or name.endswith((".py", ".sh"))
        if words[place - 1] not in _TAKE_A_NAME
    ]


def _is_one_variable(word: str) -> bool:
    """Whether the spaces in it belong to a value, and do not set off a program."""
    return bool(_VARIABLE.fullmatch(word)) and not any(
        each in LAUNCHERS or _PYTHON.fullmatch(each) or each.endswith(".py")
        for each in word.split()[1:]
    )


def is_command_line(first: object, cwd: Path) -> bool:
    """Whether this is the first word of a command line, or a whole one, and not a script's path."""
    if not isinstance(first, str) or os.path.isfile(cwd / first):
        return False
    word, *more = first.removeprefix("$ ").split() or [""]
    name = os.path.basename(word)
    is_program = name in (*LAUNCHERS, *_PREFIXES, *_SHELLS) or _PYTHON.fullmatch(name)
    is_program = is_program or _RUNNERS.match(first.removeprefix("$ "))
    has_more = "&&" in more or (more and word.endswith((".py", ".sh")))
    return bool(is_program or _VARIABLE.fullmatch(word) or has_more)


def require_script(name: str, cwd: Path) -> None:
    if name in _SHELLS or name.endswith(".sh"):
        raise Zero3Error(f"{name} cannot be run as a Python script; give the command in it")
    if not os.path.isfile(cwd / name):
        raise Zero3Error(
            f"{name}: no such file; give a Python script, or a command of python, torchrun, "
            "accelerate, deepspeed, trl, llamafactory-cli or swift"
        )


def _after_python(words: list[str]) -> tuple[list[str], bool]:
    """The script or module with its arguments. The interpreter's own options are dropped."""
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if option in ("-W", "-X"):
            del words[:1]
        elif module := re.fullmatch(r"-[uBOsE]*m(.*)", option):
            if words := [*filter(None, [module[1]]), *words]:
                return words, True
        elif re.match(r"-[uBOsE]*c", option):
            raise Zero3Error("python -c cannot be run; save that code as a file")
    if not words:
        raise Zero3Error("the command names no script after python")
    return words, False
