"""The subset construction that determinises a lattice, pruned to a beam.

An output state is a subset of input states, each with the costs and the string that it still owes. Two subsets
are one state under the same conditions as in Kaldi, so the result accepts the same paths as Kaldi's, also those
that lie beyond the beam because they join arcs that are each within it.

States are expanded in the order of their lowest input state. That order is topological, so a state's forward
cost is final when it is expanded, and the input is read from start to end with no priority queue.
"""

from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import float32, uint32

from bridge.arrays import Array
from bridge.compiled.bitset import empty_bitset, has_bit, pop_next, set_bit
from bridge.compiled.kernels import inline, kernel, signed, unsigned
from bridge.lattice.lattice import ARC, EPSILON, Lattice


def _record(**fields: str) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


# A member of a subset. Its string is in `Tables.symbols`.
ELEMENT = _record(state="u4", graph="f4", acoustic="f4", string="u4", length="u4")
# A subset is an output state, or a shortcut: the targets of some arcs with one label, before epsilons are followed.
# A shortcut leads to the subset `target`, and adds costs and a string. `same_start` links the states that have the
# same lowest input state, and `number` is a state's place in the output.
SUBSET = _record(
    extra_cost="f8", first="u4", size="u4", hash="u4", same_start="u4", number="u4",
    target="u4", graph="f4", acoustic="f4", string="u4", length="u4",
)  # fmt: skip
# The best path found to an input state. It ends with `arc` from the state `source`; with no arc, `source` is the
# element that it starts from.
PATH = _record(graph="f4", acoustic="f4", source="u4", arc="i4", length="u4")
# An arc with a label, out of an element of the state that is being expanded; and all the steps with one label.
STEP = _record(element="u4", arc="u4", previous="i4")
GROUP = _record(cost="f8", label="i4", last_step="i4", slot="u4")
COUNTS = _record(subsets="i8", elements="i8", symbols="i8", arcs="i8", output_symbols="i8", states="i8")

_NONE = 0  # subset 0 is not used
_NO_ARC = -1
_MIX = unsigned(0x9E3779B97F4A7C15)


class Tables(NamedTuple):
    """The working memory and the output of the subset construction."""

    counts: Array
    """One COUNTS: how much of each array is in use."""
    subsets: Array
    slots: Array
    """A hash table of subsets."""
    elements: Array
    symbols: Array
    output: Lattice
    steps: Array
    groups: Array
    group_slots: Array
    """A hash table from label to 1 + group."""
    paths: Array
    """One for each input state, valid for those that are or have just been `pending`."""
    pending: Array
    starting_at: Array
    """For each input state, the last output state whose lowest it is."""

    @classmethod
    def allocate(cls, states: int, room: int, transition_ids: int) -> Self:
        """Tables for an input of `states`. `room`, a power of two, is how many subsets fit."""
        output = Lattice(np.empty(room + 1, uint32), np.empty(room, ARC), np.empty(16 * room, np.int32))
        return cls(
            np.zeros(1, COUNTS),
            np.empty(room, SUBSET),
            np.zeros(2 * room, uint32),
            np.empty(8 * room, ELEMENT),
            np.empty(64 * room, np.uint16 if transition_ids <= 1 << 16 else np.int32),  # most of the memory
            output,
            np.empty(room, STEP),
            np.empty(room // 8, GROUP),
            np.zeros(room // 4, uint32),
            np.empty(states, PATH),
            empty_bitset(states),
            np.zeros(states, uint32),
        )


class Outcome(IntEnum):
    DONE = 0
    TABLES_FULL = 1
    OVER_BUDGET = 2


@kernel
def build_subsets(lattice: Lattice, backward: Array, beam: float, delta: float, budget: int, tables: Tables) -> Outcome:
    """Fill `tables.output`. `backward` are the input's backward costs, and `budget` limits `_bytes_used`."""
    counts, subsets, output = tables.counts[0], tables.subsets, tables.output
    start = tables.elements[0]
    start.state = start.graph = start.acoustic = start.string = start.length = 0
    counts.subsets = counts.elements = 1
    # The start state keeps its costs and strings whole, since no arc leads to it that could carry them.
    if not _close(lattice, tables, 0, 1):
        return Outcome.TABLES_FULL
    subsets[_intern(tables, 1, False, delta)].extra_cost = 0
    output.first_arc[0] = 0
    for lowest in range(len(backward)):
        subset = tables.starting_at[lowest]
        while subset != _NONE:
            if not _expand(lattice, backward, beam, delta, tables, subsets[subset]):
                return Outcome.TABLES_FULL
            if _bytes_used(tables) > budget:
                return Outcome.OVER_BUDGET
            subsets[subset].number = counts.states
            counts.states += 1
            output.first_arc[counts.states] = counts.arcs
            subset = subsets[subset].same_start
    for arc in output.arcs[: counts.arcs]:
        arc.next = subsets[arc.next].number
    return Outcome.DONE


@inline
def _bytes_used(tables: Tables) -> int:
    """The memory that counts against --max-mem.

    Rough, like Kaldi's count: the same sizes for arcs and elements. Kaldi's strings share their beginnings and ours
    do not, so three quarters of the true size count if that is more. Kaldi's own true size is over twice its count.
    """
    counts = tables.counts[0]
    strings = tables.symbols.itemsize * counts.symbols + 4 * counts.output_symbols
    return signed(max(32 * counts.arcs + 24 * counts.elements, (strings + 20 * counts.elements) * 3 // 4))


@inline
def _expand(lattice: Lattice, backward: Array, beam: float, delta: float, tables: Tables, state: Any) -> bool:
    """Add the state's arcs that are within the beam. Returns False if there is no room."""
    group_count = _group_steps(lattice, backward, tables, state)
    if group_count < 0:
        return False
    best = np.inf
    for group in tables.groups[:group_count]:
        best = min(best, group.cost)
        tables.group_slots[group.slot] = 0
    for group in tables.groups[:group_count]:
        # Measured from the state's own best arc, so that rounding cannot leave a state with none.
        extra_cost = state.extra_cost + (group.cost - best)
        if extra_cost <= beam and not _add_arc(lattice, delta, tables, group, extra_cost):
            return False
    return True


@inline
def _group_steps(lattice: Lattice, backward: Array, tables: Tables, state: Any) -> int:
    """Group the labelled arcs out of a state's elements by label. Returns the number of groups, or -1."""
    groups, slots, step_count, group_count = tables.groups, tables.group_slots, 0, 0
    for member in range(state.first, state.first + state.size):
        element = tables.elements[member]
        for index in range(lattice.first_arc[element.state], lattice.first_arc[element.state + 1]):
            arc = lattice.arcs[index]
            if arc.label == EPSILON:
                continue
            if step_count == len(tables.steps) or group_count == len(groups):
                return -1
            slot = signed(unsigned(arc.label) * _MIX >> unsigned(32)) & (len(slots) - 1)
            while slots[slot] and groups[slots[slot] - 1].label != arc.label:
                slot = (slot + 1) & (len(slots) - 1)
            if not slots[slot]:
                group = groups[group_count]
                group.cost, group.label, group.last_step, group.slot = np.inf, arc.label, -1, slot
                slots[slot] = group_count = group_count + 1
            group, step = groups[slots[slot] - 1], tables.steps[step_count]
            group.cost = min(
                group.cost, backward[arc.next] + arc.graph + arc.acoustic + element.graph + element.acoustic
            )
            step.element, step.arc, step.previous, group.last_step = member, index, group.last_step, step_count
            step_count += 1
    return group_count


@inline
def _add_arc(lattice: Lattice, delta: float, tables: Tables, group: Any, extra_cost: float) -> bool:
    """Add the output arc for a group of steps, and its target if that is new. Returns False if there is no room."""
    counts, subsets, output = tables.counts[0], tables.subsets, tables.output
    first = counts.elements
    if counts.arcs == len(output.arcs) or counts.subsets + 2 > len(subsets) or not _take_steps(lattice, tables, group):
        return False
    arc = output.arcs[counts.arcs]
    arc.label, arc.graph, arc.acoustic, arc.string, arc.length = group.label, 0, 0, counts.output_symbols, 0
    if not _factor_out(tables, first, arc):
        return False
    shortcut = subsets[_intern(tables, first, True, delta)]
    if shortcut.target == _NONE:
        first, graph, acoustic, length = counts.elements, arc.graph, arc.acoustic, arc.length
        arc.graph = arc.acoustic = 0
        if not (_close(lattice, tables, shortcut.first, shortcut.size) and _factor_out(tables, first, arc)):
            return False
        shortcut.target = _intern(tables, first, False, delta)
        shortcut.graph, shortcut.acoustic, arc.graph, arc.acoustic = arc.graph, arc.acoustic, graph, acoustic
        shortcut.string, shortcut.length = arc.string + length, arc.length - length
    elif not _append_string(tables, arc, output.symbols, shortcut.string, shortcut.length):
        return False
    arc.next, arc.graph, arc.acoustic = shortcut.target, arc.graph + shortcut.graph, arc.acoustic + shortcut.acoustic
    subsets[arc.next].extra_cost = min(subsets[arc.next].extra_cost, extra_cost)
    counts.arcs += 1
    return True


@inline
def _offer_path(
    tables: Tables, state: int, graph: float32, acoustic: float32, source: int, arc: int, length: int
) -> int:
    """Keep the better of this path to `state` and the one known. Returns 1 if the state has become pending."""
    path, is_new = tables.paths[unsigned(state)], not has_bit(tables.pending, state)
    set_bit(tables.pending, state)
    total, known = graph + acoustic, path.graph + path.acoustic
    if is_new | (total < known) | ((total == known) & (graph < path.graph)):
        path.graph, path.acoustic, path.source, path.arc, path.length = graph, acoustic, source, arc, length
    return int(is_new)


@inline
def _take_steps(lattice: Lattice, tables: Tables, group: Any) -> bool:
    """Add an element for each state that a group's steps reach."""
    index, waiting, state = group.last_step, 0, len(tables.paths)
    while index >= 0:
        step = tables.steps[index]
        element, arc = tables.elements[step.element], lattice.arcs[step.arc]
        graph, acoustic, length = (
            element.graph + arc.graph,
            element.acoustic + arc.acoustic,
            element.length + arc.length,
        )
        waiting += _offer_path(tables, signed(arc.next), graph, acoustic, step.element, step.arc, length)
        index, state = step.previous, min(state, signed(arc.next))
    for _ in range(waiting):
        state = pop_next(tables.pending, state, len(tables.paths))
        end = _add_element(tables, state)
        if end < 0:
            return False
        path = tables.paths[state]
        end = _copy_before(tables.symbols, end, lattice.symbols, lattice.arcs[path.arc])
        _copy_before(tables.symbols, end, tables.symbols, tables.elements[path.source])
    return True


@inline
def _close(lattice: Lattice, tables: Tables, first: int, size: int) -> bool:
    """Follow epsilons from some elements, and add an element for each state reached that has a label to offer."""
    for member in range(first, first + size):
        element = tables.elements[member]
        _offer_path(tables, signed(element.state), element.graph, element.acoustic, member, _NO_ARC, element.length)
    state, waiting = signed(tables.elements[first].state), signed(size)
    while waiting:
        state = pop_next(tables.pending, state, len(tables.paths))
        path, has_label = tables.paths[unsigned(state)], state == len(tables.paths) - 1
        waiting -= 1
        for index in range(lattice.first_arc[unsigned(state)], lattice.first_arc[unsigned(state + 1)]):
            arc = lattice.arcs[index]
            if arc.label != EPSILON:
                has_label = True
                continue
            graph, acoustic, length = path.graph + arc.graph, path.acoustic + arc.acoustic, path.length + arc.length
            waiting += _offer_path(tables, signed(arc.next), graph, acoustic, state, index, length)
        if has_label:
            end = _add_element(tables, state)
            if end < 0:
                return False
            while path.arc != _NO_ARC:
                end = _copy_before(tables.symbols, end, lattice.symbols, lattice.arcs[uint32(path.arc)])
                path = tables.paths[path.source]
            _copy_before(tables.symbols, end, tables.symbols, tables.elements[path.source])
    return True


@inline
def _add_element(tables: Tables, state: int) -> int:
    """Add an element for the path to `state`. Returns the end of its string, which is yet to be written, or -1."""
    counts, path = tables.counts[0], tables.paths[unsigned(state)]
    if counts.elements == len(tables.elements) or counts.symbols + path.length > len(tables.symbols):
        return signed(-1)
    element = tables.elements[unsigned(counts.elements)]
    element.state, element.graph, element.acoustic = state, path.graph, path.acoustic
    element.string, element.length = counts.symbols, path.length
    counts.elements += 1
    counts.symbols += path.length
    return signed(counts.symbols)


@inline
def _copy(target: Array, to: int, source: Array, start: int, length: int) -> None:
    """Copy `length` symbols.

    Strings are so short that a plain loop is best; its early exit keeps it from being vectorised.
    """
    for offset in range(unsigned(length)):
        symbol = source[unsigned(start) + offset]
        if symbol == 0:
            break
        target[unsigned(to) + offset] = symbol


@inline
def _copy_before(target: Array, end: int, source: Array, owner: Any) -> int:
    """Copy the string of an arc or an element so that it ends at `end`. Returns where it starts."""
    _copy(target, end - owner.length, source, owner.string, owner.length)
    return signed(end - owner.length)


@inline
def _append_string(tables: Tables, arc: Any, source: Array, start: int, length: int) -> bool:
    counts = tables.counts[0]
    if counts.output_symbols + length > len(tables.output.symbols):
        return False
    _copy(tables.output.symbols, counts.output_symbols, source, start, length)
    counts.output_symbols += length
    arc.length += length
    return True


@inline
def _factor_out(tables: Tables, first: int, arc: Any) -> bool:
    """Move the best costs and the common prefix of the newest elements, those from `first` on, to `arc`."""
    counts, symbols = tables.counts[0], tables.symbols
    elements = tables.elements[first : counts.elements]
    best = leader = elements[0]
    shared = unsigned(leader.length)
    for element in elements[1:]:
        total, known = element.graph + element.acoustic, best.graph + best.acoustic
        if total < known or (total == known and element.graph < best.graph):
            best = element
        limit, shared = min(shared, unsigned(element.length)), unsigned(0)
        while shared < limit and symbols[element.string + shared] == symbols[leader.string + shared]:
            shared += unsigned(1)
    graph, acoustic, end = best.graph, best.acoustic, signed(leader.string)
    arc.graph, arc.acoustic = arc.graph + graph, arc.acoustic + acoustic
    if not _append_string(tables, arc, symbols, leader.string, signed(shared)):
        return False
    for element in elements:
        element.graph, element.acoustic = element.graph - graph, element.acoustic - acoustic
        element.length -= shared
        _copy(symbols, end, symbols, element.string + shared, element.length)
        element.string, end = end, end + element.length
    counts.symbols = end
    return True


@inline
def _intern(tables: Tables, first: int, is_shortcut: bool, delta: float) -> uint32:
    """The subset that equals the newest elements, which are then dropped; or a new one that consists of them."""
    counts, slots = tables.counts[0], tables.slots
    elements = tables.elements[first : counts.elements]
    mixed = unsigned(0)
    for element in elements:
        mixed = (mixed + element.state) * _MIX
    for symbol in tables.symbols[elements[0].string : counts.symbols]:
        mixed = (mixed + unsigned(symbol)) * _MIX
    digest = uint32(mixed >> unsigned(33) << unsigned(1) | unsigned(is_shortcut))
    slot = unsigned(digest) * unsigned(len(slots)) >> unsigned(32)
    while slots[slot] != _NONE:
        known = tables.subsets[slots[slot]]
        if known.hash == digest and _are_equal(tables, elements, tables.elements[known.first :][: known.size], delta):
            counts.elements, counts.symbols = first, elements[0].string
            return uint32(slots[slot])
        slot = (slot + unsigned(1)) & unsigned(len(slots) - 1)
    slots[slot], subset = counts.subsets, tables.subsets[counts.subsets]
    subset.first, subset.size, subset.hash, subset.target, subset.extra_cost = (
        first,
        len(elements),
        digest,
        _NONE,
        np.inf,
    )
    if not is_shortcut:
        subset.same_start, tables.starting_at[elements[0].state] = tables.starting_at[elements[0].state], counts.subsets
    counts.subsets += 1
    return uint32(slots[slot])


@inline
def _are_equal(tables: Tables, elements: Array, others: Array, delta: float) -> bool:
    """Whether two subsets have the same states and strings, and costs within `delta`. Strings lie end to end."""
    if len(elements) != len(others):
        return False
    length = 0
    for index in range(len(elements)):
        ours, theirs = elements[index], others[index]
        difference = (ours.graph + ours.acoustic) - (theirs.graph + theirs.acoustic)
        if ours.state != theirs.state or ours.length != theirs.length or abs(difference) > delta:
            return False
        length += ours.length
    for offset in range(length):
        if tables.symbols[elements[0].string + offset] != tables.symbols[others[0].string + offset]:
            return False
    return True
