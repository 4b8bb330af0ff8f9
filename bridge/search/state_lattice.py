"""Turn a pruned trellis into a lattice, with a state for each token."""

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel, signed
from bridge.errors import InputError
from bridge.graph.layout import Graph
from bridge.lattice.lattice import FINAL, Lattice
from bridge.search.trellis import Trellis


def state_lattice(graph: Graph, trellis: Trellis, last: int, finals: Array, transition_ids: int) -> Lattice:
    """A state for each token up to frame `last`, and an arc for each link. `finals` are that frame's weights."""
    token_end, link_end, *_ = trellis.frames[last + 1].item()
    numbers = np.zeros(token_end, np.uint32)
    if not sort_tokens(trellis, last, np.zeros(token_end + 1, np.uint32), numbers):
        raise InputError("the graph has a cycle of epsilon arcs, which a lattice cannot hold")
    arcs = link_end - 1 + int(np.isfinite(finals).sum())  # the first link, to the start state, is no arc
    lattice = Lattice.allocate(token_end, arcs, np.arange(transition_ids, dtype=np.int32))
    links_to_arcs(graph, trellis, last, finals, numbers, lattice)
    return lattice


@kernel
def sort_tokens(trellis: Trellis, last: int, counts: Array, numbers: Array) -> bool:
    """Give the tokens `numbers` from 0, in topological order. Returns False for a cycle. Both start as zeros."""
    depths = numbers  # until a token has its number, the most epsilon links that lead to it in a row
    for frame in range(last + 1):
        this, following, has_changed = trellis.frames[frame], trellis.frames[frame + 1], True
        start, end = this.first_token, following.first_token
        while has_changed:
            has_changed = False
            for link in trellis.links[this.first_epsilon : following.first_link]:
                if depths[link.target] <= depths[link.source]:
                    depths[link.target], has_changed = depths[link.source] + 1, True
                    if depths[link.target] >= end - start:
                        return False
        for token in range(start, end):
            counts[start + depths[token]] += 1
        number = start - 1
        for place in range(start, end):
            counts[place], number = number, number + counts[place]
        for token in range(start, end):
            place = start + depths[token]
            numbers[token], counts[place] = counts[place], counts[place] + 1
    return True


@kernel
def links_to_arcs(graph: Graph, trellis: Trellis, last: int, finals: Array, numbers: Array, lattice: Lattice) -> None:
    """Fill `lattice`, by a counting sort of the links on their sources."""
    frames, first_arc, last_state = trellis.frames, lattice.first_arc, len(lattice.first_arc) - 2
    for link in trellis.links[1 : frames[last + 1].first_link]:
        first_arc[numbers[link.source]] += 1
    for index in range(len(finals)):
        first_arc[numbers[frames[last].first_token + index]] += finals[index] < np.inf
    for state in range(last_state + 1):
        first_arc[state + 1] += first_arc[state]
    for index in range(len(finals)):
        if finals[index] < np.inf:
            arc = lattice.arcs[_take_last_free(first_arc, numbers[frames[last].first_token + index])]
            arc.label, arc.next, arc.graph, arc.acoustic = FINAL, last_state, finals[index], 0
            arc.string = arc.length = 0
    for frame in range(last + 1):
        for link in trellis.links[max(frames[frame].first_link, 1) : frames[frame + 1].first_link]:
            arc, labels = lattice.arcs[_take_last_free(first_arc, numbers[link.source])], graph.labels[link.arc]
            arc.label, arc.next, arc.graph = labels.word, numbers[link.target], graph.arcs[link.arc].weight
            arc.string, arc.length = labels.transition_id, labels.transition_id != 0
            arc.acoustic = np.float64(link.cost) + frames[frame].offset - arc.graph if arc.length else 0


@inline
def _take_last_free(first_arc: Array, state: int) -> int:
    first_arc[state] -= 1
    return signed(first_arc[state])
