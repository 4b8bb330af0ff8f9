"""A language model that is an FST, such as G.fst, in which a sentence costs what its cheapest path does."""

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, signed
from bridge.errors import InputError, UnsupportedGraphError
from bridge.graph.prepared import pack, prepared, unpack
from bridge.kaldi.fst import ARC, Fst, read_fst
from bridge.kaldi.objects import ObjectReader
from bridge.model.input_file import InputFile

NO_ROOM, NEGATIVE_CYCLE = -1, -2
"""What `follow_states` and `start_states` may give in place of a length."""


def load_language_fst(file: InputFile, *, projects: bool) -> Fst:
    """Load an FST, with each state's arcs sorted by their output labels. Unless it `projects`, it must be an acceptor.

    A large one is checked once, and then mapped from the cache.
    """

    def prepare(reader: ObjectReader) -> memoryview:
        start, finals, first_arc, arcs = read_fst(reader)
        if not projects and (arcs["ilabel"] != arcs["olabel"]).any():
            raise UnsupportedGraphError("its input and output labels differ: expected an acceptor, as fstproject makes")
        if not (finals.min(initial=0) > -np.inf and arcs["weight"].min(initial=0) > -np.inf):
            raise InputError("it is damaged: it has a cost that is not a number")
        if start < 0:
            raise InputError("it has no states: expected a language model")
        keys = np.repeat(np.arange(len(finals)) << 32, np.diff(first_arc)) | arcs["olabel"]
        return pack([start, finals, first_arc, arcs[keys.argsort(kind="stable")]])

    start, *arrays = unpack(prepared(file, f"language model {projects}", [], prepare), "i8", "f4", "i8", ARC)
    return Fst(int(start[0]), *arrays)


@inline
def start_states(fst: Fst, states: Array) -> int:
    """Write the FST's states that can be reached with no word, each with its cost, and return how many there are."""
    states[0].state, states[0].cost = fst.start, 0
    return _follow_epsilons(fst, states, 1)


@inline
def follow_states(fst: Fst, states: Array, word: int, after: Array) -> tuple[int, float]:
    """Write the states that `word` leads to from any of `states`, and return their number and the least cost.

    Each one's own cost is what it has beyond that. So back-off arcs are followed as determinisation would follow them.
    """
    length = 0
    for source in states:
        low, end = fst.first_arc[source.state], fst.first_arc[source.state + 1]
        high = end
        while low < high:
            middle = (low + high) >> 1
            if fst.arcs[middle].olabel < word:
                low = middle + 1
            else:
                high = middle
        while low < end and fst.arcs[low].olabel == word:
            if length == len(after):
                return NO_ROOM, 0.0
            length = _relax(after, length, fst.arcs[low].next, source.cost + fst.arcs[low].weight)[0]
            low += 1
    length, least = _follow_epsilons(fst, after, length), np.inf
    for index in range(length):
        least = min(least, after[index].cost)
    for index in range(length):
        after[index].cost -= least
    return length, least


@inline
def end_cost(fst: Fst, states: Array) -> float:
    """The least cost of ending the sentence in any of `states`."""
    least = np.inf
    for source in states:
        least = min(least, source.cost + fst.finals[source.state])
    return least


@inline
def _relax(states: Array, length: int, state: int, cost: float) -> tuple[int, int]:
    """Add a state, or lower its cost. Returns the new length, and the index of what changed or else that length."""
    for index in range(length):
        if states[index].state == state:
            is_cheaper = cost < states[index].cost
            states[index].cost = min(cost, states[index].cost)
            return length, index if is_cheaper else length
    states[length].state, states[length].cost = state, cost
    return length + (cost < np.inf), length


@inline
def _follow_epsilons(fst: Fst, states: Array, length: int) -> int:
    first, rounds = 0, 0
    while first < length:
        index, first, rounds = first, len(states), rounds + 1
        if rounds > length + 1:
            return NEGATIVE_CYCLE
        while index < length:
            state = states[index].state
            for arc in fst.arcs[fst.first_arc[state] : fst.first_arc[state + 1]]:
                if arc.olabel:
                    break
                if length == len(states):
                    return NO_ROOM
                length, changed = _relax(states, length, arc.next, states[index].cost + arc.weight)
                first = min(first, changed) if changed <= index else first
            index += 1
    return signed(length)
