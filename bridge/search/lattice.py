"""Lattices as flat arrays, and the one that a pruned trellis holds."""

from typing import NamedTuple, Self

import numpy as np

from bridge.compiled.kernels import inline, kernel, signed
from bridge.errors import InputError
from bridge.kaldi.objects import Array
from bridge.search.graph import Graph
from bridge.search.trellis import Trellis

ARC = np.dtype(
    [("label", "i4"), ("next", "u4"), ("graph", "f4"), ("acoustic", "f4"), ("string", "u4"), ("length", "u4")],
    align=True,
)
EPSILON = 0
FINAL = -1


class Lattice(NamedTuple):
    """An acyclic acceptor of words, whose arcs carry two costs and a string of transition-ids.

    It starts in state 0, and every arc leads to a higher state. A final weight is an arc with the label FINAL to
    the last state, which has no other use.
    """

    first_arc: Array
    """[states + 1] uint32. The arcs of state s are `arcs[first_arc[s]:first_arc[s + 1]]`."""
    arcs: Array
    """ARC. Its transition-ids are `symbols[string:string + length]`."""
    symbols: Array
    """int32."""

    @classmethod
    def allocate(cls, states: int, arcs: int, symbols: Array) -> Self:
        """A lattice whose arcs are still to be filled in."""
        return cls(np.zeros(states + 1, np.uint32), np.empty(arcs, ARC), symbols)

    @property
    def state_count(self) -> int:
        """The number of states, the last one included."""
        return len(self.first_arc) - 1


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


def split_arcs(lattice: Lattice, second_labels: Array) -> Lattice:
    """Follow each arc with one that has only its `second_labels`; if that is EPSILON, with none."""
    if not (added := int(np.count_nonzero(second_labels))):
        return lattice
    split = Lattice.allocate(lattice.state_count + added, len(lattice.arcs) + added, lattice.symbols)
    insert_states(lattice, second_labels, np.empty(lattice.state_count, np.uint32), split)
    return split


@kernel
def insert_states(lattice: Lattice, second_labels: Array, numbers: Array, split: Lattice) -> None:
    """Fill `split`. Each new state comes just after its arc's source, which keeps the order topological."""
    added = 0
    for state in range(len(numbers)):
        numbers[state] = state + added
        for index in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            added += second_labels[index] != EPSILON
    for state in range(len(numbers)):
        middle, shift = signed(numbers[state]), numbers[state] - state
        end = split.first_arc[middle + 1] = lattice.first_arc[state + 1] + shift
        for index in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            split.arcs[index + shift] = lattice.arcs[index]
            first = split.arcs[index + shift]
            first.next = numbers[first.next]
            if second_labels[index] != EPSILON:
                second = split.arcs[end]
                second.label, second.next = second_labels[index], first.next
                second.graph = second.acoustic = second.string = second.length = 0
                first.next = middle = middle + 1
                split.first_arc[middle + 1] = end = end + 1


def join_chains(lattice: Lattice) -> Lattice:
    """The lattice with one arc for each chain of arcs that has no branch, and no word after its first."""
    arcs, first_arc, count = lattice.arcs, lattice.first_arc, lattice.state_count
    is_link = (np.diff(first_arc) == 1) & (np.bincount(arcs["next"], minlength=count) == 1)
    is_link[is_link] = arcs["label"][first_arc[:-1][is_link]] == EPSILON
    links, symbols = int(is_link.sum()), np.empty(arcs["length"].sum(dtype=np.int64), np.int32)
    joined = Lattice.allocate(count - links, len(arcs) - links, symbols)
    follow_links(lattice, is_link, np.cumsum(~is_link, dtype=np.uint32), joined)
    return joined


@kernel
def follow_links(lattice: Lattice, is_link: Array, counts: Array, joined: Lattice) -> None:
    """Fill `joined`. `counts` are the states up to and with each one that are no links of a chain."""
    end = symbols = 0
    for state in range(len(is_link)):
        if is_link[state]:
            continue
        for index in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            arc, whole = lattice.arcs[index], joined.arcs[end]
            whole.label, whole.graph, whole.acoustic, whole.string = arc.label, 0, 0, symbols
            while True:
                whole.graph, whole.acoustic = whole.graph + arc.graph, whole.acoustic + arc.acoustic
                for offset in range(arc.length):
                    joined.symbols[symbols] = lattice.symbols[arc.string + offset]
                    symbols += 1
                if not is_link[arc.next]:
                    break
                arc = lattice.arcs[lattice.first_arc[arc.next]]
            whole.next, whole.length = counts[arc.next] - 1, symbols - whole.string
            end += 1
        joined.first_arc[counts[state]] = end


@kernel
def find_backward_costs(lattice: Lattice, costs: Array) -> None:
    """The cost of the best path from each state to the end."""
    costs[-1] = 0
    for state in range(len(costs) - 2, -1, -1):
        best = np.inf
        for arc in lattice.arcs[lattice.first_arc[state] : lattice.first_arc[state + 1]]:
            best = min(best, costs[arc.next] + arc.graph + arc.acoustic)
        costs[state] = best


def backward_costs(lattice: Lattice) -> Array:
    """[states] float64: the cost of the best path from each state to the end."""
    find_backward_costs(lattice, costs := np.empty(lattice.state_count))
    return costs


def prune_lattice(lattice: Lattice, beam: float) -> Lattice:
    """The lattice without the arcs that are on no path within `beam` of the best. Cut-off states stay, with no arcs."""
    pruned = Lattice.allocate(lattice.state_count, len(lattice.arcs), lattice.symbols)
    copy_within_beam(lattice, backward_costs(lattice), float(beam), np.full(lattice.state_count, np.inf), pruned)
    return pruned._replace(arcs=pruned.arcs[: pruned.first_arc[-1]])


@kernel
def copy_within_beam(lattice: Lattice, backward: Array, beam: float, extra_costs: Array, pruned: Lattice) -> None:
    """Fill `pruned`. `extra_costs` start as inf."""
    extra_costs[0], end = 0, 0
    for state in range(len(backward)):
        for index in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            arc = lattice.arcs[index]
            extra_cost = extra_costs[state] + (backward[arc.next] + arc.graph + arc.acoustic - backward[state])
            if extra_cost <= beam:
                extra_costs[arc.next] = min(extra_costs[arc.next], extra_cost)
                pruned.arcs[end] = arc
                end += 1
        pruned.first_arc[state + 1] = end
