"""The cheapest paths through a lattice, for any costs on its arcs."""

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import kernel
from bridge.lattice.lattice import Lattice


class CheapestPaths:
    """The cheapest path through each arc. A path is a list of indices of arcs."""

    def __init__(self, lattice: Lattice, costs: Array) -> None:
        self._lattice, self._costs = lattice, costs
        self._from_start, self.to_end = np.full((2, lattice.state_count), np.inf)
        self._arc_into, self._arc_out, self._previous = np.zeros((3, lattice.state_count), np.int64)
        self._from_start[0] = 0
        _sweep(lattice, costs, self._from_start, self.to_end, self._arc_into, self._arc_out, self._previous)

    @property
    def best(self) -> list[int]:
        """The cheapest of all; empty if there is no path."""
        return self.onward(0) if self.to_end[0] < np.inf else []

    @property
    def through_costs(self) -> Array:
        """For each arc, the cost of the cheapest path through it."""
        before = np.repeat(self._from_start, np.diff(self._lattice.first_arc))
        return np.asarray(before + self._costs + self.to_end[self._lattice.arcs["next"]])

    def through(self, arc: int) -> list[int]:
        """The cheapest path through `arc`, which must be on one."""
        state, before = int(np.searchsorted(self._lattice.first_arc, np.uint32(arc), "right")) - 1, []
        while state:
            before.append(int(self._arc_into[state]))
            state = int(self._previous[state])
        return [*reversed(before), arc, *self.onward(int(self._lattice.arcs["next"][arc]))]

    def onward(self, state: int) -> list[int]:
        """The cheapest path from `state` to the end. `to_end` has each state's cost for that."""
        path, targets = [], self._lattice.arcs["next"]
        while state < len(self._arc_out) - 1:
            path.append(arc := int(self._arc_out[state]))
            state = int(targets[arc])
        return path


def total_costs(lattice: Lattice, graph_scale: float = 1.0) -> Array:
    """Each arc's two costs together, as float64."""
    return np.asarray(graph_scale * lattice.arcs["graph"].astype(float) + lattice.arcs["acoustic"])


def path_words(lattice: Lattice, path: list[int]) -> list[int]:
    """The words along a path."""
    return [label for label in lattice.arcs["label"][path].tolist() if label > 0]


def path_alignment(lattice: Lattice, path: list[int]) -> Array:
    """The transition-id of each frame along a path."""
    strings = lattice.arcs[["string", "length"]][path].tolist()
    return np.concatenate([lattice.symbols[start : start + length] for start, length in strings])


@kernel
def _sweep(
    lattice: Lattice, costs: Array, from_start: Array, to_end: Array, arc_into: Array, arc_out: Array, previous: Array
) -> None:
    for state in range(len(to_end)):
        for arc in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            target = lattice.arcs[arc].next
            if from_start[state] + costs[arc] < from_start[target]:
                from_start[target], arc_into[target], previous[target] = from_start[state] + costs[arc], arc, state
    to_end[-1] = 0
    for state in range(len(to_end) - 2, -1, -1):
        to_end[state] = np.inf
        for arc in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            if costs[arc] + to_end[lattice.arcs[arc].next] < to_end[state]:
                to_end[state], arc_out[state] = costs[arc] + to_end[lattice.arcs[arc].next], arc
