"""A lattice's best words at each of several weights, and their errors against a reference."""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel, signed
from bridge.lattice.lattice import Lattice
from bridge.lattice.paths import sweep_backward


class BestWords(NamedTuple):
    """The best path's words at each setting of a sweep, as `words[start:end]` of its `spans`, which may be shared."""

    words: Array
    spans: Array


def best_words(lattice: Lattice, settings: Array, reference: Array, errors: Array) -> BestWords:
    """Find the best path at each setting of a sweep, and add its word errors to `errors`.

    A setting is a divisor for the acoustic costs and a cost for each word.
    """
    states, count = lattice.state_count, len(settings)
    found = BestWords(np.empty(count * states, np.int32), np.empty((count, 2), np.int32))
    work = np.empty(len(lattice.arcs)), np.empty(states), np.empty(states, np.int64)
    end = find_best_words(lattice, settings, reference, *work, np.empty(len(reference) + 1, np.int64), found, errors)
    return BestWords(found.words[:end].copy(), found.spans)


@kernel
def find_best_words(
    lattice: Lattice,
    settings: Array,
    reference: Array,
    costs: Array,
    to_end: Array,
    arc_out: Array,
    row: Array,
    found: BestWords,
    errors: Array,
) -> int:
    """Fill `found`, and return how many of its words are used."""
    words, start, end, distance = found.words, 0, 0, len(reference)
    for setting in range(len(settings)):
        for index in range(len(costs)):
            arc = lattice.arcs[index]
            costs[index] = arc.graph + arc.acoustic / settings[setting, 0] + settings[setting, 1] * (arc.label > 0)
        sweep_backward(lattice, costs, to_end, arc_out)
        state, length, shared = 0, 0, 0
        while state < len(to_end) - 1 and to_end[0] < np.inf:
            arc = lattice.arcs[arc_out[state]]
            state = signed(arc.next)
            if arc.label > 0:
                words[end + length] = arc.label
                shared += start + length < end and words[start + length] == arc.label
                length += 1
        if not shared == length == end - start:
            start, end = end, end + length
            distance = _edit_distance(words[start:end], reference, row)
        found.spans[setting, 0], found.spans[setting, 1] = start, end
        errors[setting] += distance
    return end


@inline
def _edit_distance(words: Array, reference: Array, row: Array) -> int:
    for column in range(len(row)):
        row[column] = column
    for word in words:
        diagonal = row[0]
        row[0] += 1
        for column in range(1, len(row)):
            best = min(diagonal + (word != reference[column - 1]), row[column] + 1, row[column - 1] + 1)
            diagonal, row[column] = row[column], best
    return signed(row[-1])
