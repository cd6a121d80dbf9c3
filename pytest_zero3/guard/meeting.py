"""How the ranks agree on a verdict: through torch's key-value store, with no collective.

A collective that one rank misses hangs the others, and on NCCL ends the run. Here every wait has a
deadline, and a rank that fails says so to the rest.
"""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pytest_zero3.errors import Zero3Error
from pytest_zero3.output.text import first_line

T = TypeVar("T")
A = TypeVar("A")

#: How many meetings of each series this process has been to.
_attended: Counter[str] = Counter()


class Unverified(Exception):
    """There is no verdict on some of the save. The message says why."""


class Absent(Unverified):
    """Some ranks did not answer, so there can be no further step."""


def trouble(error: Exception) -> str:
    if isinstance(error, Zero3Error | Unverified):
        return first_line(str(error), 400)
    return f"the guard itself failed ({type(error).__name__}: {first_line(str(error))})"


class Meeting:
    """The ranks that verify one save. All take the same steps, and rank 0 decides each.

    Whatever passes between them goes as JSON.
    """

    def __init__(self, timeout: float) -> None:
        """A meeting of this process alone, until it `convene`s the others."""
        self.rank, self.size = 0, 1
        self._timeout = timeout
        self._store: Any = None
        self._prefix = ""
        self._steps = 0

    def convene(self, series: str, subject: str, patience: float) -> bool:
        """Wait for every rank. Rank 0 gives up after ``patience`` seconds, and stays alone.

        The others wait for the whole timeout, as rank 0 may still be writing. Returns whether all
        came. The ``subject`` tells a rank that is late from one that has missed a meeting.
        """
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return True
        self._store = dist.distributed_c10d._get_default_store()
        rank, size = dist.get_rank(), dist.get_world_size()
        # torchrun keeps its store when it restarts the ranks.
        run = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        while True:
            _attended[series] += 1
            self._prefix = f"zero3-guard/{run}/{series}/{_attended[series]}"
            if not rank:
                others = [f"here/{other}" for other in range(1, size)]
                is_full = self._await(others, min(patience, self._timeout))
                self._put("roll", [is_full, subject])
                self._drop(others)
                break
            self._put(f"here/{rank}", None)
            if not self._await(["roll"], self._timeout):
                raise Absent(f"rank 0 did not come to verify it within {self._timeout:g} s")
            is_full, its_subject = self._get("roll")
            if is_full:
                break
            if its_subject == subject:
                raise Absent("rank 0 gave up waiting for the other ranks")
        if is_full:
            self.rank, self.size = rank, size
        return bool(is_full)

    def step(self, work: Callable[[], T], decide: Callable[[list[T]], A]) -> A:
        """Every rank does the work, and gets what rank 0 decides from their results.

        If the work or the decision fails anywhere, every rank raises `Unverified`.
        """
        self._steps += 1
        mine = self._attempt(work)
        if self.rank:
            self._put(f"{self._steps}/{self.rank}", mine)
            if not self._await([f"{self._steps}/answer"], 2 * self._timeout):
                raise Absent(f"rank 0 did not answer within {2 * self._timeout:g} s")
            answer = self._get(f"{self._steps}/answer")
        else:
            answer = self._decide(mine, decide)
            if self.size > 1:
                self._put(f"{self._steps}/answer", answer)
        if "value" not in answer:
            raise (Absent if answer.get("is_absent") else Unverified)(answer["trouble"])
        value: A = answer["value"]
        return value

    def _decide(self, mine: dict[str, Any], decide: Callable[[list[T]], A]) -> dict[str, Any]:
        names = [f"{self._steps}/{rank}" for rank in range(1, self.size)]
        if names and not self._await(names, self._timeout):
            return {
                "trouble": f"a rank did not answer within {self._timeout:g} s",
                "is_absent": True,
            }
        results = [mine, *map(self._get, names)]
        # Every rank has read the last answer by now.
        self._drop([*names, f"{self._steps - 1}/answer"] if names else [])
        for rank, result in enumerate(results):
            if "trouble" in result:
                is_alone = any("value" in each for each in results)
                return {"trouble": (f"on rank {rank}, " if is_alone else "") + result["trouble"]}
        return self._attempt(lambda: decide([each["value"] for each in results]))

    @staticmethod
    def _attempt(work: Callable[[], object]) -> dict[str, Any]:
        try:
            return {"value": json.loads(json.dumps(work()))}
        except Exception as error:
            return {"trouble": trouble(error)}

    def _put(self, name: str, value: object) -> None:
        self._store.set(f"{self._prefix}/{name}", json.dumps(value))

    def _get(self, name: str) -> Any:
        return json.loads(self._store.get(f"{self._prefix}/{name}"))

    def _drop(self, names: Sequence[str]) -> None:
        for name in names:
            self._store.delete_key(f"{self._prefix}/{name}")

    def _await(self, names: Sequence[str], seconds: float) -> bool:
        # The store's own wait would block NCCL's monitor thread, which shares the connection.
        keys, start = [f"{self._prefix}/{name}" for name in names], time.monotonic()
        while not self._store.check(keys):
            if (waited := time.monotonic() - start) > seconds:
                return False
            time.sleep(min(0.001 + waited / 20, 1))
        return True
