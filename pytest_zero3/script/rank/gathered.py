"""Finds a write to a gathered weight that ZeRO-3 drops, as the block has no ``modifier_rank``."""

from __future__ import annotations

import ast
import re
import sys
import weakref
from contextlib import ExitStack
from functools import cache
from typing import Any

from pytest_zero3 import patching
from pytest_zero3.frames import source_of
from pytest_zero3.script.advice.situation import Line
from pytest_zero3.script.rank.journal import called_straight_by_script, report, script_line
from pytest_zero3.script.rank.lending import on_cpu
from pytest_zero3.weights import partitions
from pytest_zero3.weights.findings import finding

#: A block that does one of these may mean its change to last only as long as the block.
_USES = re.compile(r"merge|save|dump|export|push|yield|\.state_dict\(")


class _Block:
    """This rank's stretch of each weight as the block began, and whether a module has run since."""

    def __init__(self, parameters: list[Any]) -> None:
        self.before = [(each, _gathered_stretch(each)) for each in parameters]
        self.has_run = False
        modules = sys.modules["torch"].nn.modules.module
        self.hooks = ExitStack()
        self.hooks.enter_context(modules.register_module_forward_pre_hook(self._on_forward))

    def _on_forward(self, *_: object) -> None:
        self.has_run = True

    def loses_a_write(self) -> bool:
        """On one rank the gathered weight may be the partition itself, which keeps the write."""
        for each, before in self.before:
            if not (self.has_run or (now := _gathered_stretch(each)).equal(before)):
                kept = on_cpu(partitions.local_values(each)).reshape(-1)[: len(now)]
                if not now.equal(kept.float().nan_to_num()):
                    return True
        return False


def _gathered_stretch(parameter: Any) -> Any:
    start, stop = partitions.region_of(parameter, sys.modules["torch"].distributed.get_rank())
    return on_cpu(parameter.data.reshape(-1)[start:stop]).float().nan_to_num()


@cache
def _is_for_good(line: Line | None) -> bool:
    """Whether a ``with`` statement is on this line, and makes no use of what it changes."""
    tree = ast.parse(source_of(line[0]) if line else "")
    blocks = (each for each in ast.walk(tree) if isinstance(each, ast.With))
    own = (each for each in blocks if line and each.lineno <= line[1] < each.body[0].lineno)
    return any(not _USES.search(ast.unparse(each)) for each in own)


@cache
def _report(line: Line | None) -> None:
    """It is reported once for each line."""
    lost = finding(
        "stale-values",
        "a gathered weight was changed, and gets its old values back as the block ends",
        cause="without modifier_rank, GatheredParameters gives a copy to read",
        fix="pass modifier_rank=0 to that GatheredParameters",
    )
    report("written", "a weight", 0, [lost])


def install() -> None:
    blocks: weakref.WeakKeyDictionary[Any, _Block] = weakref.WeakKeyDictionary()

    @patching.wrap("watch-gathered-writes")
    def enter_or_exit(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        if block := blocks.pop(self, None):
            block.hooks.close()
            if not any(args) and block.loses_a_write():
                _report(script_line())
        result = wrapped(*args, **kwargs)
        is_to_read = wrapped.__name__ == "__enter__" and self.enabled and self.src_rank is None
        if is_to_read and called_straight_by_script(__name__) and _is_for_good(script_line()):
            blocks[self] = _Block([each for each in self.params if each.is_floating_point()])
        return result
