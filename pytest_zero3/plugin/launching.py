"""The ``zero_launch`` fixture's value."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_zero3.configs import config_file
from pytest_zero3.configs.deepspeed import build_config
from pytest_zero3.plugin.controller import Controller
from pytest_zero3.plugin.selection import Shape
from pytest_zero3.script.options import Options
from pytest_zero3.script.result import LaunchResult
from pytest_zero3.script.run import Script, run_script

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
        self._shape = shape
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
        variables = {name: str(value) for name, value in (env or {}).items()}
        with _environment(stack, report, overrides, path) as environment:
            run = run_script(
                self._controller.launcher,
                Script([path, *args], folder, options, environment, variables),
                None if keep_stage else self.stage,
                self.size,
                math.inf if self._controller.is_debugged else timeout or self._timeout,
                self._controller.output(self.size, always_keep=True),
            )
        self._controller.note(self._item, self._shape, run.job, other_stack=bool(environment))
        launch = run.launch
        for text in launch.adaptations:
            print(f"adapted: {text}")
        if launch.failure and check:
            pytest.fail(launch.failure, pytrace=False)
        if run.mismatch and not (launch.failure or keep_stage):
            warnings.warn(f"{path.name} may pass for nothing: {run.mismatch}", stacklevel=2)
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
    from pytest_zero3.script import stack

    with stack.built(name, report, overrides, script, print) as environment:
        yield environment
