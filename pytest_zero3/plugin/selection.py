"""Which worlds a test runs in: its marker says where it can, and the options choose."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import pytest
from packaging.requirements import InvalidRequirement, Requirement

from pytest_zero3 import libraries
from pytest_zero3.plugin.parameters import unique_id
from pytest_zero3.settings import Settings, seconds, sizes, stages
from pytest_zero3.world_ids import world_id

#: The id under which hosts know a test, which plugins such as xdist may change later.
COLLECTED_AS = pytest.StashKey[str]()
#: How many selected tests had no stage and size among those asked for.
LEFT_OUT = pytest.StashKey[int]()


class Shape(NamedTuple):
    """The ZeRO stage and the world size that a test is parametrized with."""

    stage: int
    size: int
    #: False for the placeholder of a test that the options leave no world for.
    chosen: bool = True

    def __repr__(self) -> str:
        return world_id(self.stage, self.size)


def _longest(value: object) -> float:
    return max(map(seconds, value if isinstance(value, list | tuple) and value else [value]))


_ARGUMENTS: dict[str, Callable[[object], Any]] = {
    "stage": stages,
    "world_size": sizes,
    "timeout": _longest,
}


def _marked(node: pytest.Item) -> dict[str, Any]:
    """The ``zero`` markers' arguments. For each, the marker nearest to the test wins."""
    values: dict[str, Any] = {}
    # pytest lists a parameter's own markers after its function's.
    own = node.callspec.marks if hasattr(node, "callspec") else []
    for mark in [*(each for each in own if each.name == "zero"), *node.iter_markers("zero")]:
        if mark.args:
            raise ValueError(f"name the argument, as in zero(stage={mark.args[0]!r})")
        for name, value in mark.kwargs.items():
            if name not in _ARGUMENTS:
                guesses = difflib.get_close_matches(name, _ARGUMENTS, 1, 0.5)
                fix = (
                    f"did you mean {guesses[0]}?" if guesses else "use stage, world_size or timeout"
                )
                raise ValueError(f"there is no argument {name!r}; {fix}")
            if value is not None:
                values.setdefault(name, _ARGUMENTS[name](value))
    return values


def marked_timeout(item: pytest.Item) -> float | None:
    return _marked(item).get("timeout")


def requirements(node: pytest.Item) -> list[str]:
    wanted = [each for mark in node.iter_markers("zero_requires") for each in mark.args]
    if {"tiny_model", "tiny_tokenizer"} & set(getattr(node, "fixturenames", ())):
        wanted.append("transformers")
    return wanted


def _choose(allowed: tuple[int, ...] | None, name: str, settings: Settings) -> tuple[int, ...]:
    asked: tuple[int, ...] = getattr(settings, name)
    if allowed is None:
        return asked
    common = tuple(value for value in asked if value in allowed)
    # A mere default does not rule a test out.
    return common if common or name in settings.given else allowed


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    node, problem = metafunc.definition, None
    try:
        marked = _marked(node)
        for requirement in requirements(node):
            Requirement(requirement)
    except (InvalidRequirement, TypeError) as error:
        cause = str(error).partition("\n")[0]
        problem = f"@pytest.mark.zero_requires: {cause}; give strings such as 'peft>=0.15'"
    except ValueError as error:
        problem = f"@pytest.mark.zero: {error}"
    if {"zero_world", "zero_launch"} <= set(metafunc.fixturenames):
        problem = "zero_world runs on the ranks and zero_launch in the controller; use one of them"
    if problem:
        pytest.fail(f"{node.nodeid}: {problem}", pytrace=False)
    if "_zero_shape" not in metafunc.fixturenames:
        return
    shapes = [
        Shape(stage, size)
        for size in _choose(marked.get("world_size"), "world_size", settings)
        for stage in _choose(marked.get("stage"), "stage", settings)
    ] or [Shape(settings.stage[0], settings.world_size[0], chosen=False)]
    metafunc.parametrize("_zero_shape", shapes, ids=str, indirect=True)


def shape_of(item: pytest.Item) -> Shape | None:
    shape: Shape | None = (
        item.callspec.params.get("_zero_shape") if hasattr(item, "callspec") else None
    )
    return shape


def runs_on_ranks(item: pytest.Item) -> bool:
    return shape_of(item) is not None and "zero_world" in getattr(item, "fixturenames", ())


def _fits(item: pytest.Item, shape: Shape) -> bool:
    """Whether the markers allow this world. Those of a ``pytest.param`` are known only now."""
    try:
        marked = _marked(item)
    except ValueError as error:
        raise pytest.UsageError(f"{item.nodeid}: @pytest.mark.zero: {error}") from None
    return (
        shape.chosen
        and shape.stage in marked.get("stage", [shape.stage])
        and shape.size in marked.get("world_size", [shape.size])
    )


class Selection:
    """Skips tests whose libraries are absent, and deselects those that the options rule out."""

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.stash[COLLECTED_AS] = unique_id(item)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        left_out = {item for item in items if (shape := shape_of(item)) and not _fits(item, shape)}
        if left_out:
            config.hook.pytest_deselected(items=[item for item in items if item in left_out])
            items[:] = [item for item in items if item not in left_out]
        config.stash[LEFT_OUT] = len(left_out)
        for item in items:
            if problem := next(filter(None, map(libraries.lack, requirements(item))), None):
                item.add_marker(pytest.mark.skip(reason=problem))
