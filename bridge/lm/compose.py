"""Add a language model's costs to a lattice, whose states are split by what the model remembers."""

import math
from typing import NamedTuple, Self

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel, signed
from bridge.errors import InputError
from bridge.kaldi.fst import Fst
from bridge.lattice.lattice import EPSILON, FINAL, Lattice, connect
from bridge.lm.const_arpa import ConstArpa, follow_history, start_history
from bridge.lm.grammar import NEGATIVE_CYCLE, NO_ROOM, end_cost, follow_states, start_states

NgramModel = Fst | ConstArpa

# A model's state is a few of these: an FST's states with their costs, or a const ARPA model's nodes.
_ELEMENT = np.dtype([("state", "i8"), ("cost", "f8")])
_PAIR = np.dtype([("state", "i4"), ("start", "i4"), ("end", "i4"), ("sibling", "i4"), ("number", "i4")])
# As in Kaldi's determinisation, states whose costs agree this closely are one.
_STEPS_A_UNIT = 1024
_MOST_ROOM = 1 << 26


class _Tables(NamedTuple):
    pairs: Array
    """Of a lattice's state and a model's, which is `elements[start:end]`. Pair 0 stands for the end."""
    elements: Array
    slots: Array
    """A hash table of the pairs; 0 for none."""
    newest: Array
    """Each lattice state's last pair. The others follow from `sibling`."""
    output: Lattice

    @classmethod
    def allocate(cls, lattice: Lattice, room: int) -> Self:
        tables = np.empty(room, _PAIR), np.empty(4 * room, _ELEMENT), np.zeros(2 * room, np.int32)
        return cls(*tables, np.zeros(lattice.state_count, np.int32), Lattice.allocate(room, 4 * room, lattice.symbols))


def add_costs(lattice: Lattice, model: NgramModel, scale: float) -> Lattice:
    """The lattice with `scale` times the model's cost on each path, and without the paths that the model forbids.

    The model does not see labels below FINAL.
    """
    room = 1 << max(len(lattice.arcs).bit_length() + 1, 8)
    fst, arpa = (model, None) if isinstance(model, Fst) else (None, model)
    while room <= _MOST_ROOM:
        states, arcs = _compose(lattice, fst, arpa, float(scale), tables := _Tables.allocate(lattice, room))
        if states == NEGATIVE_CYCLE:
            raise InputError("the language model has a cycle of epsilon arcs whose cost is negative")
        if states != NO_ROOM:
            return connect(Lattice(tables.output.first_arc[: states + 1], tables.output.arcs[:arcs], lattice.symbols))
        room *= 4
    raise InputError("its lattice is too large to rescore: expected a narrower lattice beam")


@kernel
def _compose(
    lattice: Lattice, fst: Fst | None, arpa: ConstArpa | None, scale: float, tables: _Tables
) -> tuple[int, int]:
    """Fill `tables.output` for whichever model is given. Returns its states and arcs, or why it failed."""
    pairs, elements, output, used = tables.pairs, tables.elements, tables.output, 0
    if fst is not None:
        used = start_states(fst, elements)
    if arpa is not None:
        used = start_history(arpa, elements)
    if used < 0:
        return used, 0
    count, states, arcs = _find_pair(tables, 0, 0, used, 1) + 1, 0, 0
    for state in range(len(tables.newest) - 1):
        pair = signed(tables.newest[state])
        while pair:
            before = elements[pairs[pair].start : pairs[pair].end]
            for arc in lattice.arcs[lattice.first_arc[state] : lattice.first_arc[state + 1]]:
                if arcs == len(output.arcs) or count == len(pairs) or used + len(before) >= len(elements):
                    return NO_ROOM, 0
                after, length, cost = elements[used:], len(before), 0.0
                if arc.label == EPSILON or arc.label < FINAL:
                    for index in range(length):
                        after[index] = before[index]
                else:
                    if fst is not None:
                        if arc.label == FINAL:
                            cost = end_cost(fst, before)
                        else:
                            length, cost = follow_states(fst, before, arc.label, after)
                    if arpa is not None:
                        word = arpa.last_word if arc.label == FINAL else signed(arc.label)
                        length, cost = follow_history(arpa, before, word, after)
                if length < 0:
                    return length, 0
                if cost < np.inf:
                    target = 0 if arc.label == FINAL else _find_pair(tables, arc.next, used, used + length, count)
                    if target == count:
                        count, used = count + 1, used + length
                    output.arcs[arcs] = arc
                    output.arcs[arcs].graph, output.arcs[arcs].next = arc.graph + scale * cost, target
                    arcs += 1
            pairs[pair].number, pair, states = states, signed(pairs[pair].sibling), states + 1
            output.first_arc[states] = arcs
    pairs[0].number, output.first_arc[states + 1] = states, arcs
    for index in range(arcs):
        output.arcs[index].next = pairs[output.arcs[index].next].number
    return states + 1, arcs


@inline
def _rounded(cost: float) -> int:
    return math.floor(min(cost, 1e12) * _STEPS_A_UNIT + 0.5)


@inline
def _find_pair(tables: _Tables, state: int, start: int, end: int, count: int) -> int:
    """The pair of a lattice's `state` and the model's `elements[start:end]`. If it is new, it becomes pair `count`."""
    elements, code = tables.elements, signed(state)
    for element in elements[start:end]:
        code = (code * 1_000_003 + element.state * 7919 + _rounded(element.cost)) & 0xFFFFFFFF
    slot = (code * 0x61C88647 >> 20) & (len(tables.slots) - 1)
    while tables.slots[slot]:
        pair = tables.pairs[tables.slots[slot]]
        is_same = pair.state == state and pair.end - pair.start == end - start
        for offset in range((end - start) * is_same):
            old, new = elements[pair.start + offset], elements[start + offset]
            is_same &= old.state == new.state and _rounded(old.cost) == _rounded(new.cost)
        if is_same:
            return signed(tables.slots[slot])
        slot = (slot + 1) & (len(tables.slots) - 1)
    pair = tables.pairs[count]
    pair.state, pair.start, pair.end, pair.sibling = state, start, end, tables.newest[state]
    tables.slots[slot] = tables.newest[state] = count
    return count
