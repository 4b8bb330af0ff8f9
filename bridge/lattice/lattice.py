"""A lattice as flat arrays, and the operations that reshape one."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import kernel, signed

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

    def sources(self) -> Array:
        """The state that each arc leaves."""
        return np.repeat(np.arange(self.state_count), np.diff(self.first_arc))

    def remove_acoustic_scale(self, scale: float) -> None:
        """Make its acoustic costs as Kaldi's decoders store them, in place."""
        self.arcs["acoustic"] /= scale or 1


def no_words() -> Lattice:
    """The lattice whose one path is empty."""
    return Lattice(np.array([0, 1, 1], np.uint32), np.array([(FINAL, 1, 0, 0, 0, 0)], ARC), np.empty(0, np.int32))


def concatenate(lattices: Sequence[Lattice]) -> Lattice:
    """The lattice whose paths are one of each of `lattices` in turn."""
    if len(lattices) < 2:
        return lattices[0] if lattices else no_words()
    first_arcs, arcs, states, arc_count, symbols = [], [], 0, 0, 0
    for lattice in lattices:
        first_arcs.append(lattice.first_arc[:-2] + arc_count)
        arcs.append(moved := lattice.arcs.copy())
        moved["next"] += states
        moved["string"] += symbols
        states, arc_count = states + lattice.state_count - 1, arc_count + len(moved)
        symbols += len(lattice.symbols)
    for earlier in arcs[:-1]:  # each one's last state is the next one's first
        earlier["label"][earlier["label"] == FINAL] = EPSILON
    first_arc = np.concatenate([*first_arcs, [arc_count] * 2]).astype(np.uint32)
    return Lattice(first_arc, np.concatenate(arcs, dtype=ARC), np.concatenate([each.symbols for each in lattices]))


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


def connect(lattice: Lattice) -> Lattice:
    """The lattice with only the states that are on a path. If there is none, it has two states and no arcs."""
    first_arc, arcs, symbols = prune_lattice(lattice, np.finfo(float).max)
    is_kept = np.diff(first_arc) > 0
    is_kept[[0, -1]] = True
    arcs["next"] = (is_kept.cumsum() - 1)[arcs["next"]]
    return Lattice(first_arc[np.append(is_kept, True)], arcs, symbols)
