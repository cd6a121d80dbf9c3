"""One posted command: leading variables, a launcher or none, and a script with its arguments."""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_zero3.configs import moved
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script import checkouts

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
    "axolotl": "axolotl",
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
    "axolotl": ("train",),
}
VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
PYTHON = re.compile(r"python[\d.]*")
_DOTTED = re.compile(r"[A-Za-z_]\w*(\.\w+)+(?<!\.yaml)(?<!\.yml)(?<!\.json)(?<!\.py)")
SHELLS = ("bash", "sh")
PREFIXES = ("env", "nohup", "time", "exec")
#: These only choose where the command after their own options runs.
RUNNERS = re.compile(r"(uv|poetry|pdm|pixi|pipenv|hatch|conda|mamba|micromamba) run\b|srun\b")
_LIGHTNING = re.compile(rb"DeepSpeedStrategy|deepspeed_stage_|strategy\W{1,4}deepspeed")
PROJECT_FILES = ("setup.py", "pyproject.toml")
_TAKE_A_NAME = ("-n", "--name", "-p", "--prefix", "--python", "--with", "--extra", "--group", "-e")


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
    #: The other commands of its shell script that a tiny run takes in turn.
    before: tuple[Command, ...] = ()
    after: tuple[Command, ...] = ()

    @property
    def package(self) -> str | None:
        return LAUNCHERS[self.launcher] if self.launcher else None

    @property
    def sequence(self) -> tuple[Command, ...]:
        return *self.before, self, *self.after

    @property
    def module(self) -> str | None:
        """The module that is run in place of a script, as far as the words alone tell."""
        if self.is_module:
            return self.words[0]
        is_flag = {"-m", "--module"}.__contains__
        after = itertools.dropwhile(lambda word: not is_flag(word), self.words)
        return next(filter(_DOTTED.fullmatch, after), None) if self.launcher else None

    def starts_ranks(self, cwd: Path) -> bool:
        """Without a launcher, only Lightning does."""
        sources = (file.read_bytes() for file in self.python_files(cwd))
        texts = (os.fsencode(" ".join(self.words)), *sources)
        return bool(self.launcher) or any(map(_LIGHTNING.search, texts))

    def typed(self) -> list[str]:
        return [*(f"{name}={value}" for name, value in self.variables.items()), *self.words]

    def python_files(self, cwd: Path) -> list[Path]:
        """The files of the user's that this may run."""
        names = [word for word in self.words if word.endswith(".py")]
        if not (self.launcher or self.is_module):
            names.insert(0, self.words[0])
        for word in self.words if self.launcher else self.words[:1]:
            if re.fullmatch(r"\w+(\.\w+)*", word):
                paths = (root + word.replace(".", "/") for root in ("", "src/"))
                names += [path + end for path in paths for end in (".py", "/__main__.py")]
        return list(filter(os.path.isfile, (cwd / self.folder / n for n in dict.fromkeys(names))))


def project_roots(cwd: Path, script: Path) -> list[Path]:
    """A reporter has usually installed the repository, or the part of it, that holds the script."""
    inner = (each for each in script.resolve().parents if cwd.resolve() in each.parents)
    own = (each for each in inner if any((each / name).exists() for name in PROJECT_FILES))
    return [each for root in (cwd, *own) for each in (root, root / "src") if each.is_dir()]


def after_prefixes(given: list[str], cwd: Path) -> tuple[dict[str, str], list[str]]:
    variables, words = {}, list(given)
    while words and not os.path.isfile(cwd / words[0]):
        if assignment := VARIABLE.fullmatch(words[0]):
            variables[assignment[1]] = assignment[2]
        elif RUNNERS.match(" ".join(words[:2])) and (starts := programs(words)):
            del words[1 : starts[0]]
        elif words[0] not in PREFIXES:
            break
        del words[0]
    return variables, words


def of_words(
    words: list[str], variables: dict[str, str], cwd: Path, *, may_be_made: bool = False
) -> Command:
    """With ``may_be_made``, an earlier command may yet write the script."""
    if not words:
        raise Zero3Error("name a script, as in: zero3 run --tiny --config ds.json train.py")
    here, notes = moved.with_files_here(words, cwd)
    if notes:
        posted = of_words(here, variables, cwd, may_be_made=may_be_made)
        return replace(posted, notes=(*notes, *posted.notes))
    if entry := checkouts.entry_for(words, cwd):
        posted = of_words(
            [entry[1] if word == entry[0] else word for word in words], variables, cwd
        )
        return replace(
            posted, notes=(f"{entry[0]} is not here, so LLaMA-Factory's release is run",)
        )
    program, is_module = os.path.basename(words[0]), False
    if PYTHON.fullmatch(program):
        words, is_module = _after_python(words[1:])
        program = _MODULES.get(words[0], "") if is_module else ""
    if program in LAUNCHERS:
        if (allowed := _SUBCOMMANDS.get(program)) and not set(words[1:2]) & set(allowed):
            raise Zero3Error(f"of {program}'s commands, only {', '.join(allowed)} can be run")
        return Command((program, *words[1:]), variables, program)
    if not (is_module or may_be_made):
        require_script(words[0], cwd)
    return Command(tuple(words), variables, is_module=is_module)


def programs(words: list[str]) -> list[int]:
    """The places of the words that could start a command. An environment may be named swift."""
    return [
        place
        for place, name in enumerate(map(os.path.basename, words))
        if name in LAUNCHERS or PYTHON.fullmatch(name) or name.endswith((".py", ".sh"))
        if words[place - 1] not in _TAKE_A_NAME
    ]


def require_script(name: str, cwd: Path) -> None:
    if name in SHELLS or name.endswith(".sh"):
        raise Zero3Error(f"{name} cannot be run as a Python script; give the command in it")
    if not os.path.isfile(cwd / name):
        raise Zero3Error(
            f"{name}: no such file; give a Python script, or a command of python, torchrun, "
            "accelerate, deepspeed, trl, llamafactory-cli, swift or axolotl"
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
