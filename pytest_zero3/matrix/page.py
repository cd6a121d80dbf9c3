"""The grid as one web page with no scripts and nothing to fetch. A cell opens as a popover."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jinja2

from pytest_zero3.matrix.grid import MARKS, PASS, Grid
from pytest_zero3.matrix.results import StackResult, exit_status
from pytest_zero3.output.text import plain, web_link


def render(results: Sequence[StackResult]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    templates.filters["web_link"] = web_link
    return templates.get_template("page.html").render(
        grid=Grid(results), status=exit_status(results), marks=MARKS, passed=PASS
    )
