"""Every name, argument and option of the released version is still there.

Add to surface.txt at each release, and never take a line out.
"""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from pytest_zero3.cli import main

LINES = [line.split() for line in Path(__file__).with_name("surface.txt").read_text().splitlines()]


def listed(kind):
    return [words for first, *words in LINES if first == kind]


def resolve(name):
    return pkgutil.resolve_name(f"pytest_zero3.{name}")


def test_no_kind_of_line_goes_unchecked():
    assert {line[0] for line in LINES} == {"argument", "fixture", "marker", "name", "option"}


@pytest.mark.parametrize("name", [name for (name,) in listed("name")])
def test_name(name):
    parent, _, last = name.rpartition(".")
    owner = resolve(parent) if parent else None
    if not (dataclasses.is_dataclass(owner) and last in owner.__dataclass_fields__):
        assert resolve(name) is not None


@pytest.mark.parametrize(("function", "argument"), listed("argument"))
def test_argument(function, argument):
    parameter = inspect.signature(resolve(function)).parameters[argument]
    assert parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)


@pytest.mark.parametrize("command", ["check", "matrix", "run", "bisect"])
def test_options_of_a_command(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    offered = set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", capsys.readouterr().out))
    released = {words[2] for words in listed("option") if words[:2] == ["zero3", command]}
    assert released
    assert released - offered == set()


@pytest.mark.parametrize(
    ("kind", "flag", "pattern"),
    [
        ("option", "--help", r"(?m)^  (--zero[\w-]+)"),
        ("marker", "--markers", r"@pytest\.mark\.(\w+)"),
        ("fixture", "--fixtures", r"(?m)^(\w+) .*pytest_zero3"),
    ],
)
def test_what_pytest_offers(pytester, kind, flag, pattern):
    offered = set(re.findall(pattern, pytester.runpytest(flag).stdout.str()))
    released = {words[-1] for words in listed(kind) if words[0] != "zero3"}
    assert released
    assert released - offered == set()
