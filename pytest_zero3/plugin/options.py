"""The ``--zero-*`` options and their ini keys. The command line overrides the ini file.

Every pytest run imports this module, so it stays small. PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from typing import Any

import pytest

from pytest_zero3.settings import OPTIONS, Settings, flag

_BISECT_HELP = "exit 0 (good), 1 (bad) or 125 (no verdict), for `git bisect run`"
_SWEEP_HELP = "add the scenarios for every architecture, adapter method and trainer installed"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("zero3", "DeepSpeed ZeRO worlds")
    for name, (_, metavar, text) in OPTIONS.items():
        action = "append" if metavar == "LIST" else "store"
        group.addoption(flag(name), action=action, metavar=metavar, help=text)
        # "args" lets a TOML file give a list as well as a string.
        kind: Any = "args" if metavar == "LIST" else "string"
        parser.addini(f"zero_{name}", text, type=kind)
    group.addoption("--zero-bisect-exit", action="store_true", help=_BISECT_HELP)
    group.addoption("--zero-sweep", action="store_true", help=_SWEEP_HELP)
    parser.addini("zero_bisect_exit", _BISECT_HELP, type="bool", default=False)


def read(config: pytest.Config) -> Settings:
    values: dict[str, Any] = {}
    typed: set[str] = set()
    for name, (parse, _, _) in OPTIONS.items():
        value, source = config.getoption(f"zero_{name}"), flag(name)
        try:
            if value is not None:
                typed.add(name)
            else:
                source = f"zero_{name} in {config.inipath or '--override-ini'}"
                if (value := config.getini(f"zero_{name}")) in ("", []):
                    continue
            values[name] = parse(value)
        except TypeError:
            raise pytest.UsageError(f"{source}: put each value in quotes") from None
        except ValueError as error:
            raise pytest.UsageError(f"{source}: {error}") from None
    if config.getoption("zero_bisect_exit") or config.getini("zero_bisect_exit"):
        values["bisect_exit"] = True
    return Settings(**values, typed=frozenset(typed), given=frozenset(values))
