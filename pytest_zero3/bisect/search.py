"""Find the first node of a history that has some change, when not every node can be tested."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


class Search(Generic[Node]):
    """Call `pick`, test that node and `record` the answer, until `pick` gives None.

    `parents` lists the nodes with parents before children, and ends with the one known to have the
    change, of which all others are ancestors. Parents that are not listed are known to lack it.
    `suspects` always holds the node that brought the change, so stopping early is safe.
    """

    def __init__(self, parents: Mapping[Node, Sequence[Node]]) -> None:
        self._nodes = list(parents)
        self._position = {node: position for position, node in enumerate(self._nodes)}
        # Sets of nodes are bit masks: histories have tens of thousands of commits.
        self._ancestry: dict[Node, int] = {}
        for node, position in self._position.items():
            mask = 1 << position
            for parent in parents[node]:
                mask |= self._ancestry.get(parent, 0)
            self._ancestry[node] = mask
        self._suspects = self._ancestry[self._nodes[-1]]
        self._unknown: set[Node] = set()

    @classmethod
    def over_line(cls, nodes: Sequence[Node]) -> Search[Node]:
        return cls({node: nodes[max(index - 1, 0) : index] for index, node in enumerate(nodes)})

    @property
    def suspects(self) -> list[Node]:
        """The nodes that may have brought the change, parents first. The last one has it."""
        return [node for node, bit in self._position.items() if self._suspects >> bit & 1]

    @property
    def steps_left(self) -> int:
        """About how many more tests are needed, if each gives an answer."""
        return sum(node not in self._unknown for node in self.suspects[:-1]).bit_length()

    def record(self, node: Node, changed: bool | None) -> None:
        """Record whether a node has the change. None means that it could not be tested."""
        if changed is None:
            self._unknown.add(node)
        elif changed:
            self._suspects &= self._ancestry[node]
        else:
            self._suspects &= ~self._ancestry[node]

    def pick(self) -> Node | None:
        suspects = self.suspects
        # How many suspects would remain if a node had the change.
        weight = {node: (self._ancestry[node] & self._suspects).bit_count() for node in suspects}
        untested = [node for node in suspects[:-1] if node not in self._unknown]
        if not untested:
            return None
        # Untestable nodes come in runs. So halve the stretches on either side of them first, and
        # only then look for a testable node in their midst.
        walls = sorted({0, len(suspects), *(weight[n] for n in suspects if n in self._unknown)})
        gaps = [
            (low, high)
            for low, high in pairwise(walls)
            if any(low < weight[node] < high for node in untested)
        ]
        outer = [gap for gap in gaps if gap[0] == 0 or gap[1] == len(suspects)]
        low, high = max(outer or gaps or [(0, len(suspects))], key=lambda gap: gap[1] - gap[0])
        return min(untested, key=lambda node: abs(2 * weight[node] - low - high))
