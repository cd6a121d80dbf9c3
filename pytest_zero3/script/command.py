"""A posted command line: leading variables, a launcher or none, and a script with its arguments."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_zero3.errors import Zero3Error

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
_PREFIXES = ("env", "nohup", "time", "exec")
#: These only choose where the command after their own options runs.
_RUNNERS = re.compile(r"(uv|poetry|pdm|pixi|pipenv|hatch|conda|mamba|micromamba) run\b|srun\b")
_TAKE_A_NAME = ("-n", "--name", "-p", "--prefix", "--python", "--with", "--extra", "--group", "-e")
_SHELL_WORDS = re.compile(r"&&?|\|\|?|;|\d?>>?(&\d)?|&>")


@dataclass(frozen=True)
class Command:
    #: A launcher's name and its arguments. Without a launcher, the script and its own.
    words: tuple[str, ...]
    variables: dict[str, str] = field(default_factory=dict)
    launcher: str | None = None
    #: Whether the script is given by the name of its module.
    is_module: bool = False

    @property
    def package(self) -> str | None:
        return LAUNCHERS[self.launcher] if self.launcher else None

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
        return [cwd / name for name in dict.fromkeys(names) if os.path.isfile(cwd / name)]


def split(text: str) -> list[str]:
    """The words of a line that was pasted whole. No shell sees it, so nothing is expanded."""
    text = re.sub(r"\\[ \t]*\r?\n", " ", text.replace("\xa0", " ")).strip().removeprefix("$ ")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise Zero3Error(f"the command cannot be split into words: {error}") from None
    if word := next(filter(_SHELL_WORDS.fullmatch, words), None):
        raise Zero3Error(f"{word!r} in the command needs a shell; give the one command, without it")
    return words


def parse(given: Sequence[object], cwd: Path) -> Command:
    words = [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in given]
    is_whole_line = len(words) == 1 or (words and not _is_one_variable(words[0]))
    if is_whole_line and len(words[0].split()) > 1 and is_command_line(words[0], cwd):
        words[:1] = split(words[0])
    variables = {}
    while words and not os.path.isfile(cwd / words[0]):
        if assignment := _VARIABLE.fullmatch(words[0]):
            variables[assignment[1]] = assignment[2]
        elif _RUNNERS.match(" ".join(words[:2])) and (starts := _programs(words)):
            del words[1 : starts[0]]
        elif words[0] not in _PREFIXES:
            break
        del words[0]
    if not words:
        raise Zero3Error("name a script, as in: zero3 run --tiny --config ds.json train.py")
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
    is_program = name in (*LAUNCHERS, *_PREFIXES, "bash", "sh") or _PYTHON.fullmatch(name)
    is_program = is_program or _RUNNERS.match(first.removeprefix("$ "))
    return bool(is_program or _VARIABLE.fullmatch(word) or (more and word.endswith(".py")))


def require_script(name: str, cwd: Path) -> None:
    if name in ("bash", "sh") or name.endswith(".sh"):
        raise Zero3Error(f"{name}: a shell script cannot be run; give the launch command in it")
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
