"""Gives a script what the deepspeed launcher passes and torchrun does not."""

from __future__ import annotations

import os
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.rank.journal import called_by_script, note


def act_as_deepspeed() -> None:
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    os.environ["LOCAL_SIZE"], os.environ["CROSS_RANK"] = str(here), os.environ["GROUP_RANK"]
    os.environ["CROSS_SIZE"] = str(int(os.environ["WORLD_SIZE"]) // here)


def install() -> None:
    @patching.wrap("local-rank-argument")
    def parse(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        namespace, rest = wrapped(*args, **kwargs)
        rank = int(os.environ["LOCAL_RANK"])
        if getattr(namespace, "local_rank", rank) != rank and called_by_script("argparse"):
            namespace.local_rank = rank
            note("--local_rank is set, as the deepspeed launcher sets it")
        return namespace, rest
