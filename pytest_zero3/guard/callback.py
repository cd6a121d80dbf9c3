"""What the two callbacks share: their options, the notice of known bugs, and the trial save."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_zero3.guard.meeting import trouble
from pytest_zero3.guard.traits import Run, known_bugs_of
from pytest_zero3.guard.verify import (
    PATIENCE,
    TIMEOUT,
    GuardWarning,
    Policy,
    SaveVerdict,
    judge,
    same_random_state,
)

TRIAL = ".zero3-trial"


class GuardCallback:
    def __init__(
        self,
        *,
        warn: bool = False,
        trial_save: bool = False,
        strict: bool = False,
        timeout: float = TIMEOUT,
    ) -> None:
        """``trial_save`` saves once as training starts, verifies that, and removes it.

        The other options are those of ``verify_save``.
        """
        self._policy = Policy(warn=warn, strict=strict, timeout=timeout)
        self._trial_save = trial_save
        #: The paths of the saves that were found sound, in order.
        self.verified: list[Path] = []
        #: The ids of the known bugs that apply to this run, once it has started.
        self.known_bugs: list[str] = []

    def _name_known_bugs(self, engine: Any, trainer: Any, is_first_rank: bool) -> None:
        if not hasattr(engine, "zero_optimization_stage"):
            return
        try:
            bugs = known_bugs_of(Run(engine, trainer))
            lines = ["known bugs apply to these versions and this config:"] if bugs else []
            for bug in bugs:
                lines += [f"- {bug.title} [{bug.id}]", f"  {' '.join(bug.advice.split())}"]
            self.known_bugs = [bug.id for bug in bugs]
        except Exception as error:
            lines = [f"known bugs were not looked up: {trouble(error)}"]
        if lines and is_first_rank:
            warnings.warn("\n".join(lines), GuardWarning, stacklevel=2)

    def _judge(
        self, model: Any, engine: Any, path: Path, series: str, patience: float = PATIENCE
    ) -> SaveVerdict:
        is_decoupled = getattr(getattr(engine, "checkpoint_engine", None), "is_decoupled", bool)
        if is_decoupled():
            return SaveVerdict(doubts=["DeepSpeed writes it in the background"])
        return judge(model, path, self._policy, series, patience)

    def _enforce(self, verdict: SaveVerdict, path: Path) -> None:
        __tracebackhide__ = True
        if verdict.enforce(path, self._policy):
            self.verified.append(path)

    def _try_saving(self, home: str | Path, save: Callable[[Path], SaveVerdict]) -> None:
        """A saver that crashes here would crash later too, so its exception is let through."""
        __tracebackhide__ = True
        folder = Path(home, TRIAL)
        try:
            with same_random_state():
                verdict = save(folder)
        finally:
            # Every rank has finished reading by now. One on each node clears its disk.
            if os.environ.get("LOCAL_RANK", "0") == "0":
                shutil.rmtree(folder, ignore_errors=True)
        verdict.findings = [
            replace(each, message=f"in a trial save, {each.message}", rescue=None)
            for each in verdict.findings
        ]
        self._enforce(verdict, folder)
