"""A lattice's best words at each of several weights, rounded and with ties broken as in Kaldi's scoring pipeline."""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import kernel, signed
from bridge.lattice.lattice import Lattice


class _Found(NamedTuple):
    """Each setting's words, last first, as `words[start:end]` of its `spans`. Neighbours may share them."""

    words: Array
    spans: Array


def best_words(lattice: Lattice, settings: Array) -> list[tuple[int, ...]]:
    """The best path's words at each row of `settings`: a float32 acoustic scale and a cost for each word.

    The list is empty if the lattice has no path.
    """
    states, count = lattice.state_count, len(settings)
    found = _Found(np.empty(count * states, np.int32), np.empty((count, 2), np.int64))
    previous, labels = np.empty((2, states), np.int32)
    if _find_best_words(lattice, settings, np.empty(states), previous, labels, found) < 0:
        return []
    spans = list(map(tuple, found.spans.tolist()))
    distinct = {span: tuple(found.words[slice(*span)][::-1].tolist()) for span in set(spans)}
    return [distinct[span] for span in spans]


def weighted(lattice: Lattice, scale: float, penalty: float) -> Lattice:
    """A copy of a lattice with one setting applied to its costs."""
    arcs = lattice.arcs.copy()
    arcs["acoustic"] *= np.float32(scale)
    arcs["graph"] += np.float32(penalty) * (arcs["label"] > 0)
    return lattice._replace(arcs=arcs)


@kernel
def _find_best_words(
    lattice: Lattice, settings: Array, costs: Array, previous: Array, labels: Array, found: _Found
) -> int:
    """Fill `found`, or return -1 for no path. For each state, the others get the cheapest way into it."""
    words, start, end = found.words, 0, 0
    for setting in range(len(settings)):
        scale, penalty = settings[setting, 0], settings[setting, 1]
        for state in range(len(costs)):
            costs[state] = np.inf if state else 0.0
        for state in range(len(costs)):
            for arc in lattice.arcs[lattice.first_arc[state] : lattice.first_arc[state + 1]]:
                graph = arc.graph + penalty if arc.label > 0 else arc.graph
                cost = costs[state] + (np.float64(graph) + np.float64(arc.acoustic * scale))
                if cost < costs[arc.next]:
                    costs[arc.next], previous[arc.next], labels[arc.next] = cost, state, arc.label
        if costs[-1] == np.inf:
            return -1
        state, length, shared = len(costs) - 1, 0, 0
        while state:
            if labels[state] > 0:
                words[end + length] = labels[state]
                shared += start + length < end and words[start + length] == labels[state]
                length += 1
            state = signed(previous[state])
        if not shared == length == end - start:
            start, end = end, end + length
        found.spans[setting, 0], found.spans[setting, 1] = start, end
    return end
