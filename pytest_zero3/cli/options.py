"""An option that three commands share."""

from __future__ import annotations

from collections.abc import Callable


def add_with_option(add: Callable[..., object]) -> None:
    """Add ``--with``, given the ``add_argument`` of a parser or of a group."""
    add(
        "--with",
        dest="overrides",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="replace or add a package: peft==0.15.1, ./peft or 'NAME @ URL'",
    )
