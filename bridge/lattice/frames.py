"""Lattices whose arcs have at most one frame each, and the acoustic costs of those frames."""

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import kernel, signed
from bridge.errors import InputError
from bridge.lattice.lattice import EPSILON, FINAL, Lattice


def one_frame_an_arc(lattice: Lattice) -> Lattice:
    """The lattice with a chain of arcs for each that has several frames. The first has the word and the costs."""
    added = int(np.maximum(lattice.arcs["length"].astype(np.int64) + (lattice.arcs["label"] == FINAL) - 1, 0).sum())
    chains = Lattice.allocate(lattice.state_count + added, len(lattice.arcs) + added, lattice.symbols)
    _make_chains(lattice, np.empty(lattice.state_count, np.int64), chains)
    return chains


class FrameCosts:
    """The acoustic cost of each transition-id at each time, which determinisation moves from arc to arc."""

    def __init__(self, lattice: Lattice) -> None:
        """Take them from a connected lattice with one frame an arc."""
        has_frame, costs = lattice.arcs["length"] > 0, lattice.arcs["acoustic"]
        if costs[~has_frame].any():
            raise InputError("it has acoustic costs on arcs with no frame: expected a lattice that is not determinised")
        self._keys, places, counts = np.unique(_keys(lattice), return_inverse=True, return_counts=True)
        self._costs = np.bincount(places, costs[has_frame]) / counts

    def restore(self, lattice: Lattice) -> None:
        """Put them back, in a lattice with one frame an arc whose paths are among the first one's."""
        costs = lattice.arcs["acoustic"]
        costs[:], costs[lattice.arcs["length"] > 0] = 0, self._costs[self._keys.searchsorted(_keys(lattice))]


def _keys(lattice: Lattice) -> Array:
    """A number for the time and the transition-id of each arc that has a frame."""
    times, arcs = np.full(lattice.state_count, -1), lattice.arcs
    if not _find_times(lattice, times):
        raise InputError("its paths into a state differ in length: expected a lattice with transition-ids")
    has_frame, starts = arcs["length"] > 0, np.repeat(times, np.diff(lattice.first_arc))
    return np.asarray(starts[has_frame] << 32 | lattice.symbols[arcs["string"][has_frame]].view(np.uint32))


@kernel
def _find_times(lattice: Lattice, times: Array) -> bool:
    times[0] = 0
    for state in range(len(times)):
        for arc in lattice.arcs[lattice.first_arc[state] : lattice.first_arc[state + 1]]:
            if arc.label != FINAL and 0 <= times[arc.next] != times[state] + arc.length:
                return False
            times[arc.next] = times[state] + arc.length
    return True


@kernel
def _make_chains(lattice: Lattice, numbers: Array, chains: Lattice) -> None:
    """Fill `chains`. The new states come just after their arc's source, which keeps the order topological."""
    count = 0
    for state in range(len(numbers)):
        numbers[state], count = count, count + 1
        for arc in lattice.arcs[lattice.first_arc[state] : lattice.first_arc[state + 1]]:
            count += max(signed(arc.length) + (arc.label == FINAL) - 1, 0)
    for state in range(len(numbers)):
        arcs, middle = lattice.arcs[lattice.first_arc[state] : lattice.first_arc[state + 1]], numbers[state]
        first = signed(chains.first_arc[middle])
        chains.first_arc[middle + 1] = end = first + len(arcs)
        for index in range(len(arcs)):
            arc, at = arcs[index], first + index
            links = max(signed(arc.length) + (arc.label == FINAL), 1)
            for link in range(links):
                part, is_last = chains.arcs[at], link == links - 1
                part.label = arc.label if (is_last if arc.label == FINAL else link == 0) else EPSILON
                part.graph, part.acoustic = 0 if link else arc.graph, 0 if link else arc.acoustic
                part.string, part.length = arc.string + link, link < arc.length
                part.next = numbers[arc.next] if is_last else middle + 1
                if not is_last:
                    at, end, middle = end, end + 1, middle + 1
                    chains.first_arc[middle + 1] = end
