"""Which of pytest's arguments are paths. pytest's own parser decides, in a process of its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pytest_zero3.stacks.environment import Environment

#: It stops pytest once the plugins' options are known, before any conftest.py is loaded. The
#: settings of the current folder are not read, as the shipped suite runs without them.
_ASK = """
import json, os, sys
sys.path[:] = filter(None, sys.path)
import pytest

class Ask:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, parser, args):
        options, unknown = parser.parse_known_and_unknown_args(args)
        given = {k: v for k, v in vars(options).items() if v and k.startswith(("zero_", "pyargs"))}
        rest = [*map(str, options.file_or_dir), *unknown]
        print(os.linesep + json.dumps([rest, given]), flush=True)
        os._exit(0)
        yield

pytest.main(sys.argv[1:], plugins=[Ask()])
sys.exit(1)
"""


@dataclass(frozen=True)
class Parsed:
    #: The arguments that are neither an option nor the value of one.
    paths: tuple[str, ...] = ()
    #: False where pytest lacks an option, as a conftest.py's, whose value may be among `paths`.
    is_certain: bool = True
    #: The values of the plugin's own options among them, by flag.
    zero_options: Mapping[str, Any] = field(default_factory=dict)
    pyargs: bool = False

    def files(self) -> list[Path]:
        """The files and folders that `paths` name."""
        return [
            Path(name) for path in self.paths if os.path.exists(name := path.partition("::")[0])
        ]


def parse(args: Sequence[str], environment: Environment | None = None) -> Parsed:
    """Parse them with the pytest and plugins of ``environment``, by default the installed ones."""
    if not args:
        return Parsed()
    python, variables = sys.executable, {}
    if environment:
        python, variables = str(environment.python), environment.variables()
    return _ask(tuple(args), python, tuple(variables.items()), os.getcwd())


@cache
def _ask(
    args: tuple[str, ...], python: str, variables: tuple[tuple[str, str], ...], cwd: str
) -> Parsed:
    done = subprocess.run(
        [python, "-c", _ASK, "-c", os.devnull, *args],
        cwd=cwd,
        env={**os.environ, **dict(variables), "PYTEST_ADDOPTS": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:  # The real run will show why, such as a plugin that is missing.
        return Parsed(tuple(arg for arg in args if not arg.startswith("-")), is_certain=False)
    rest, given = json.loads(done.stdout.splitlines()[-1])
    paths = tuple(arg for arg in rest if not arg.startswith("-"))
    options = {f"--{k.replace('_', '-')}": v for k, v in given.items() if k.startswith("zero_")}
    return Parsed(paths, len(paths) == len(rest), options, "pyargs" in given)
