"""A lattice's paths in order of cost, as lattice-to-nbest lists them."""

import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from bridge.arrays import Array
from bridge.lattice.lattice import Lattice
from bridge.lattice.paths import CheapestPaths


def paths_by_cost(lattice: Lattice, costs: Array) -> Iterator[tuple[float, list[int]]]:
    """Each path's cost and its arcs, cheapest first. Only as many are worked out as are asked for.

    Every path but the best follows an earlier one for a while, turns off it by one arc, and then takes the cheapest
    way to the end. So each path that is given adds the turns off its last stretch to the candidates.
    """
    cheapest, targets = CheapestPaths(lattice, costs), lattice.arcs["next"]
    if not (path := cheapest.best):
        return
    sources = lattice.sources()
    with np.errstate(invalid="ignore"):  # inf less inf, where no path leads on
        detours = (costs + cheapest.to_end[targets] - cheapest.to_end[sources]).tolist()
    bounds, order = lattice.first_arc.tolist(), itertools.count()
    candidates: list[tuple[float, int, list[int], int, int]] = []
    cost, stretch = float(cheapest.to_end[0]), 0
    while True:
        yield cost, path
        for position in range(stretch, len(path)):
            state = int(sources[path[position]])
            for arc in range(bounds[state], bounds[state + 1]):
                if arc != path[position] and detours[arc] < np.inf:
                    heapq.heappush(candidates, (cost + max(detours[arc], 0), next(order), path, position, arc))
        if not candidates:
            return
        cost, _, before, position, arc = heapq.heappop(candidates)
        path, stretch = [*before[:position], arc, *cheapest.onward(int(targets[arc]))], position + 1
