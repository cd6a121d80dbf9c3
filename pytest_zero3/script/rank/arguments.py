"""Sets a script's ``--local_rank``, which the deepspeed launcher passes and torchrun does not."""

from __future__ import annotations

import os
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.script.rank.journal import called_by_script, note


def install() -> None:
    @patching.wrap("local-rank-argument")
    def parse(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        namespace, rest = wrapped(*args, **kwargs)
        if hasattr(namespace, "local_rank") and called_by_script("argparse"):
            namespace.local_rank = int(os.environ["LOCAL_RANK"])
            note("--local_rank is set, as the deepspeed launcher sets it")
        return namespace, rest
