"""Read matrix files, the shipped ones and users' own."""

from __future__ import annotations

import datetime
import difflib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pytest_zero3.compat import tomllib
from pytest_zero3.errors import Zero3Error
from pytest_zero3.stacks.spec import INSTALLED, Pin, Stack

FORMAT_VERSION = 1
_STACK_KEYS = ("description", "date", "select", "python", "pins")


class _Number(str):
    """A TOML float as it was typed, so that the version 0.10 does not become 0.1."""


def shipped_files() -> dict[str, Path]:
    """The shipped matrix files, by name. They are in the package in a wheel, else beside it."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "matrices"
    if not folder.is_dir():
        folder = package.parent / "matrices"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def choose(file: str | None, names: Sequence[str]) -> list[Stack]:
    """The stacks that ``zero3 matrix [FILE] [--stack NAME]...`` means."""
    if file is None and not names:
        # Only those that give the same versions tomorrow.
        return [s for s in _shipped_stacks() if s.date and s.name in shipped_files()]
    known = load(file) if file else [*_shipped_stacks(), INSTALLED]
    if not names:
        return known
    chosen: list[Stack] = []
    for name in dict.fromkeys(names):
        found = [stack for stack in known if stack.name == name]
        if not found and not file and (name.endswith(".toml") or name in shipped_files()):
            found = load(name)
        if not found:
            listed = [s.name for s in known] if file else [*shipped_files(), INSTALLED.name]
            raise Zero3Error(
                f"{file + ': ' if file else ''}no stack is named {name!r}"
                f"{_suggest(name, [s.name for s in known])}; choose from {', '.join(listed)}"
            )
        chosen += [stack for stack in found if stack not in chosen]
    for stack in chosen:
        if twin := next((s for s in chosen if s.name == stack.name and s is not stack), None):
            raise Zero3Error(
                f"{stack.source} and {twin.source} both define {stack.name!r}; rename one"
            )
    return chosen


def load(file: str) -> list[Stack]:
    """The stacks of one file, given as a path or as the name of a shipped file."""
    shipped = shipped_files()
    if file in shipped and not Path(file).is_file():
        return _read(shipped[file], f"matrices/{file}.toml", None)
    if not Path(file).exists():
        raise Zero3Error(
            f"{file}: no such matrix file; give a TOML file or one of {', '.join(shipped)}"
        )
    return _read(Path(file), file, file)


def _shipped_stacks() -> list[Stack]:
    return [
        stack
        for name, path in shipped_files().items()
        for stack in _read(path, f"matrices/{name}.toml", None)
    ]


def _read(path: Path, source: str, argument: str | None) -> list[Stack]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text, parse_float=_Number)
    except OSError as error:
        raise Zero3Error(
            f"{source}: {error.strerror}; give a matrix file here, and tests after --"
        ) from None
    except UnicodeDecodeError:
        raise Zero3Error(f"{source} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1]
        # Escaped, so that a curly quote or a no-break space shows.
        raise Zero3Error(
            f"{source} is not valid TOML: {error}, in {line[:80]!a}; "
            'write lines like peft = "0.15.1", with its quotes, and date = 2025-03-22'
        ) from None

    version = table.pop("version", FORMAT_VERSION)
    if str(version) not in ("1", "1.0"):
        raise Zero3Error(
            f"{source}: version: this pytest-zero3 reads version {FORMAT_VERSION}, "
            f"not {version}; upgrade it"
        )
    _check_keys(table, (*_STACK_KEYS, "stacks", "version"), f"{source}: ")
    common = _fill(Stack(path.stem, source=source, file_argument=argument), table, f"{source}: ")
    stacks = []
    for name, entry in _table(table, "stacks", f"{source}: ").items():
        key = name if re.fullmatch(r"[\w-]+", name) else f'"{name}"'
        where = f"{source}: stacks.{key}."
        if not isinstance(entry, dict):
            raise Zero3Error(f"{where[:-1]} must be a table, as in [stacks.{key}]")
        for inner, value in entry.items():
            if inner[:1].isdigit() and isinstance(value, dict):
                raise Zero3Error(
                    f'{where}{inner}: a name with dots needs quotes, as in [stacks."peft-0.15.1"]'
                )
        _check_keys(entry, _STACK_KEYS, where)
        stacks.append(_fill(replace(common, name=name), entry, where))
    if not stacks and not (common.pins or common.date or common.without or common.python):
        raise Zero3Error(f'{source} defines no stack; add [pins] with a line like peft = "0.15.1"')
    return stacks or [common]


def _fill(stack: Stack, table: dict[str, Any], where: str) -> Stack:
    """Return `stack` with the keys of `table` replacing or adding to its own."""
    for key in ("description", "select"):
        if not isinstance(table.get(key, ""), str):
            raise Zero3Error(f"{where}{key} must be text in quotes")
    pins = {pin.name: pin for pin in stack.pins}
    without = set(stack.without)
    seen: dict[str, str] = {}
    for key, value in _table(table, "pins", where).items():
        name = canonicalize_name(key.partition("[")[0])
        if seen.setdefault(name, key) != key:
            raise Zero3Error(f"{where}pins.{key} is the same package as {seen[name]}; keep one")
        if value is False:
            pins.pop(name, None)
            without.add(name)
        else:
            pins[name] = _pin(key, value, f"{where}pins.{key}")
            without.discard(name)
    return replace(
        stack,
        pins=tuple(pins.values()),
        without=frozenset(without),
        date=_date(table["date"], f"{where}date") if "date" in table else stack.date,
        description=str(table.get("description", stack.description)),
        select=table.get("select", stack.select),
        python=_python(table["python"], stack, f"{where}python")
        if "python" in table
        else stack.python,
    )


def _python(value: object, stack: Stack, origin: str) -> str:
    text = str(value).strip()
    if isinstance(value, str) and "/" in text:  # A relative path starts at the matrix file.
        return os.path.abspath(Path(stack.file_argument or "").parent / os.path.expanduser(text))
    if match := re.fullmatch(r"(?:python ?|==)?(3\.\d+(?:\.\d+)?)", text, re.IGNORECASE):
        return match[1]
    raise Zero3Error(f'{origin}: write one version, like "3.13", or a path, not {text[:80]!r}')


def _pin(key: str, value: object, origin: str) -> Pin:
    if key in (*_STACK_KEYS, "version"):
        raise Zero3Error(f"{origin} is a setting, not a package; move it above [pins]")
    if isinstance(value, dict):
        raise Zero3Error(f"{origin} must be a version; a package name with dots needs quotes")
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        raise Zero3Error(f'{origin} must be one version in quotes, "*" or false, not {value}')
    text = str(value).strip()
    if text == "*":
        text = ""
    elif "://" in text:
        text = " @ " + text.removeprefix("@").strip()
    elif not text.startswith(tuple("<>=!~")):
        text = "==" + text
    try:
        return Pin(Requirement(key + text), origin)
    except InvalidRequirement:
        raise Zero3Error(
            f'{origin}: cannot read {key} = "{value}"; '
            'write a version ("0.15.1"), a range (">=0.15,<0.16"), "*" or a URL'
        ) from None


def _date(value: object, origin: str) -> datetime.date:
    if isinstance(value, datetime.datetime):
        return value.date()
    if isinstance(value, datetime.date):
        return value
    # Only with the year first is the order of day and month beyond doubt.
    if match := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)([T ].*)?", str(value).strip()):
        try:
            return datetime.date(*map(int, match.groups()[:3]))
        except ValueError as error:
            raise Zero3Error(f"{origin}: {value} is no date: {error}") from None
    raise Zero3Error(f"{origin}: write {value!r} as year-month-day, like 2025-03-22")


def _table(table: dict[str, Any], key: str, where: str) -> dict[str, Any]:
    value = table.get(key, {})
    if not isinstance(value, dict):
        example = '[pins] and then peft = "0.15.1"' if key == "pins" else "[stacks.NAME]"
        raise Zero3Error(f"{where}{key} must be a table: write {example}")
    return value


def _check_keys(table: dict[str, Any], allowed: Sequence[str], where: str) -> None:
    for key in table:
        if key not in allowed:
            raise Zero3Error(
                f"{where}{key}: unknown key{_suggest(key, allowed)}; "
                f"the keys are {', '.join(allowed)}, and packages go under [pins]"
            )


def _suggest(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" (did you mean {close[0]}?)" if close else ""
