"""A later release's functions in an earlier release's module."""

import ast

import pytest

from pytest_zero3.script.splice import changed, splice

OLD = '''
from __future__ import annotations
import dataclasses

class Base:
    def size(self):
        return 1

@dataclasses.dataclass
class Layer(Base):
    width: int = 2

    def size(self):
        """Kept."""
        return super().size() * self.width

    @property
    def name(self):
        return "old"

    @name.setter
    def name(self, value):
        pass

if True:
    def reworded(x):
        return x
'''
NEW = '''
import dataclasses
import absent_from_the_old_stack
from math import pi, tau

FACTOR = 10

class Base:
    flavour: Unknown = "plain"

    def size(self):
        return 1

@dataclasses.dataclass
class Layer(Base):
    width: int = 2
    depth: int = 3

    def size(self, extra: Unknown = 5):
        return super().size() * self._scaled() + extra + int(tau)

    def _scaled(self):
        return FACTOR * self.width

    @property
    def name(self):
        return "new"

    @name.setter
    def name(self, value):
        pass

if True:
    def reworded(x: int) -> int:
        """Only its documentation is new."""
        return (x)  # And this.
'''


def spliced(*taken):
    old, ran = ast.parse(OLD), []
    splice(old, ast.parse(NEW), taken.__contains__, lambda name: f"ran.append({name!r})")
    exec(compile(old, "old.py", "exec"), names := {"ran": ran, "__name__": __name__})
    return names["Layer"](), ran


def test_only_what_runs_differently_has_changed():
    assert set(changed(ast.parse(OLD), ast.parse(NEW))) == {"Layer.size", "Layer.name"}


@pytest.mark.parametrize(
    ("taken", "size", "name"),
    [((), 2, "old"), (["Layer.size"], 31, "old"), (["Layer.name"], 2, "new")],
)
def test_a_function_that_is_taken_gets_the_new_names_that_it_needs(taken, size, name):
    layer, ran = spliced(*taken)
    assert (layer.size(), layer.name, ran) == (size, name, ["Layer.size", "Layer.name"])
    assert (layer.size.__doc__, vars(layer)) == ("Kept.", {"width": 2})
    assert (layer.flavour, hasattr(layer, "depth")) == ("plain", False)
