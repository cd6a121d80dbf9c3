"""How a world appears in the name of a test, as in ``test_save[gpt2-zero3-ws2]``."""

import re

_WORLD_ID = re.compile(r"\[zero\d-ws\d+\]$|-zero\d-ws\d+(?=[-\]])|(?<=\[)zero\d-ws\d+-")


def world_id(stage: int, size: int) -> str:
    return f"zero{stage}-ws{size}"


def scenario_name(test: str) -> str:
    """A test's name without its world: ``test_save[gpt2]``."""
    return _WORLD_ID.sub("", test)
