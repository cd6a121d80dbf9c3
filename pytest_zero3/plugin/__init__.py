"""All code that knows pytest. This module is the entry point, with the options and fixtures.

It registers the rest, through `activation`, only in a session that uses worlds. `controller` then
runs in the user's process, `collector` in each host, and `rank` in each child.

Every pytest run imports this module, so it imports nothing heavy. PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_zero3.plugin import options
from pytest_zero3.settings import Settings

if TYPE_CHECKING:
    from pytest_zero3.plugin.launching import ZeroLaunch
    from pytest_zero3.plugin.selection import Shape
    from pytest_zero3.zero_world import ZeroWorld

_SETTINGS = pytest.StashKey[Settings]()
_MARKERS = (
    "zero(stage, world_size, timeout): where a zero_world or zero_launch test can run",
    "zero_requires(*requirements): skip, with the install command, unless these are installed",
    "zero_known_bug(*bugs): expect the failure of each KnownBug on the versions that it affects",
    "zero_without_shim(*names): run a zero_world test with these shims switched off",
)


def _settings(config: pytest.Config) -> Settings:
    if _SETTINGS not in config.stash:
        config.stash[_SETTINGS] = options.read(config)
    return config.stash[_SETTINGS]


def _activate(config: pytest.Config) -> None:
    from pytest_zero3.plugin.activation import activate

    activate(config, _settings(config))


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """Turn the exit status into one for ``git bisect run``, misuse included."""
    if not (config.getoption("zero_bisect_exit") or config.getini("zero_bisect_exit")):
        return (yield)
    from pytest_zero3.plugin.summary import bisect_status

    return (yield from bisect_status(config))


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("hypothesis_profile", None) == "zero3-deep":
        import hypothesis

        hypothesis.settings.register_profile("zero3-deep", max_examples=500, derandomize=False)
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    # Under xdist only the workers collect, so this process cannot tell whether worlds will run.
    if _settings(config).given or config.getoption("dist", "no") != "no":
        _activate(config)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "_zero_shape" in metafunc.fixturenames or marks & {"zero", "zero_requires"}:
        from pytest_zero3.plugin.selection import parametrize

        _activate(metafunc.config)
        parametrize(metafunc, _settings(metafunc.config))


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    workers = yield
    chosen = _settings(config)
    return max(1, workers // max(chosen.world_size)) if workers and chosen.given else workers


@pytest.fixture
def _zero_shape(request: pytest.FixtureRequest) -> Shape:
    if not hasattr(request, "param"):
        pytest.fail(
            "zero_world and zero_launch need a test that pytest can parametrize: name the fixture "
            "as an argument of a test function, outside unittest.TestCase",
            pytrace=False,
        )
    shape: Shape = request.param
    return shape


@pytest.fixture
def zero_world(_zero_shape: Shape) -> ZeroWorld:
    """Run this test on every rank of a torchrun world, once per stage and world size."""
    from pytest_zero3.zero_world import ZeroWorld

    return ZeroWorld(_zero_shape.stage)


@pytest.fixture
def zero_launch(request: pytest.FixtureRequest, _zero_shape: Shape) -> ZeroLaunch:
    """Run an unmodified script in a fresh torchrun world, once per stage and world size."""
    from pytest_zero3.plugin.launching import ZeroLaunch

    return ZeroLaunch(request.node, _zero_shape)


@pytest.fixture(scope="session")
def tiny_model() -> Callable[..., Any]:
    """``tiny_model(model_type, **config)``: a seeded, offline, random transformers model."""
    from pytest_zero3.tiny.models import build_model

    return build_model


@pytest.fixture
def tiny_tokenizer() -> Any:
    """An offline tokenizer with the vocabulary of every ``tiny_model``."""
    from pytest_zero3.tiny.tokenizer import build_tokenizer

    return build_tokenizer()
