"""The ``zero_launch`` fixture's value."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_zero3.frameworks.config import build_config
from pytest_zero3.frameworks.engines import mismatch
from pytest_zero3.repro import config_file
from pytest_zero3.repro.options import Options
from pytest_zero3.repro.result import LaunchResult, conclude, engines_of
from pytest_zero3.session.controller import Controller
from pytest_zero3.session.selection import Shape

if TYPE_CHECKING:
    from pytest_zero3.stacks.environment import Environment

PathLike = str | os.PathLike[str]


class ZeroLaunch:
    """Runs scripts in fresh torchrun worlds of one test's stage and size."""

    def __init__(self, item: pytest.Item, shape: Shape) -> None:
        controller = item.config.pluginmanager.get_plugin(Controller.NAME)
        assert isinstance(controller, Controller)
        self._controller = controller
        self._item = item
        self._timeout = controller.timeout(item)
        self.stage = shape.stage
        self.size = shape.size

    def __repr__(self) -> str:
        return f"<ZeroLaunch stage={self.stage} size={self.size}>"

    def config(self, **overrides: Any) -> dict[str, Any]:
        """The DeepSpeed config that ``zero_world.config`` gives, to hand to a script."""
        return build_config(self.stage, overrides)

    def __call__(
        self,
        script: PathLike,
        *args: object,
        check: bool = True,
        env: Mapping[str, object] | None = None,
        cwd: PathLike | None = None,
        timeout: float | None = None,
        keep_stage: bool = False,
        config: PathLike | Mapping[str, Any] | None = None,
        tiny: bool = False,
        steps: int | None = None,
        models: Mapping[str, str] | None = None,
        versions: PathLike | None = None,
        stack: str | None = None,
        overrides: Sequence[str] = (),
    ) -> LaunchResult:
        """Run ``script`` on every rank, and fail the test if one fails, unless ``check=False``.

        The script trains at this test's stage, whatever its own config says, unless
        ``keep_stage=True``. A relative path is looked for in ``cwd``, then beside the test.
        The arguments from ``config`` on are the options of ``zero3 run``; ``overrides`` is its
        ``--with``.
        """
        __tracebackhide__ = True
        folder = Path(cwd or ".").absolute()
        path = self._find("script", script, folder)
        if not folder.is_dir():
            pytest.fail(f"zero_launch: cwd={folder} is not a folder", pytrace=False)
        if isinstance(config, str | os.PathLike):
            config = self._find("config", config, folder)
        report = self._find("version text", versions, folder) if versions else None
        options = Options(config_file.load(config, folder), tiny, steps, models or {})
        pool, stage = self._controller.pool, None if keep_stage else self.stage
        with _environment(stack, report, overrides, path) as environment:
            job = options.job([path, *args], folder, stage, pool.new_folder("script"), environment)
            job["env"] |= {name: str(value) for name, value in (env or {}).items()}
            result = pool.run_script(self.size, timeout or self._timeout, job)
        self._controller.note(result, own_versions=environment is None)
        launch = conclude(job, result)
        _ = launch.saved  # now, before another launch can write to the same files
        for text in launch.adaptations:
            print(f"adapted: {text}")
        if launch.failure and check:
            pytest.fail(launch.failure, pytrace=False)
        problems = [mismatch(facts, self.stage, self.size) for facts, _ in engines_of(result)]
        if problems and all(problems) and not (launch.failure or keep_stage):
            warnings.warn(f"{path.name} may pass for nothing: {problems[0]}", stacklevel=2)
        return launch

    def _find(self, what: str, name: PathLike, folder: Path) -> Path:
        __tracebackhide__ = True
        places = [folder / name, self._item.path.parent / name]
        if not (path := next((place for place in places if place.is_file()), None)):
            tried = " or ".join(dict.fromkeys(map(str, places)))
            pytest.fail(f"zero_launch: there is no {what} at {tried}", pytrace=False)
        return path


@contextlib.contextmanager
def _environment(
    name: str | None, report: Path | None, overrides: Sequence[str], script: Path
) -> Iterator[Environment | None]:
    if not (name or report or overrides):
        yield None
        return
    from pytest_zero3.repro import stack

    with stack.built(name, report, overrides, script, print) as environment:
        yield environment
