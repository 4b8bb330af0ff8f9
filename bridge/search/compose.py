"""Compose a lexicon with a grammar, a state at a time, as the search reaches them.

A composed state is a state of each, and a mode that gives every pair of paths one way through:

- BETWEEN words, the grammar may follow epsilon arcs, such as those of backoff.
- WITHIN a word, only the lexicon moves, until it gives a label. Lookahead drops the arcs after which the grammar has
  none of the labels that can come next, and charges the total probability of those that it has in advance, so that
  pruning sees the language model before the word is known. A path's whole cost is unchanged.
- Once a single arc of the grammar is left, it is taken at once, so that paths from different histories merge early.
  The mode is then WITHIN plus the label, which the lexicon still owes.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from bridge.arrays import Array
from bridge.compiled.instructions import prefetch
from bridge.compiled.kernels import inline, signed, unsigned
from bridge.graph.layout import UNRESOLVED, Graph, place_arcs, place_state
from bridge.graph.lookahead import REACH_HEADER, Grammar, Lexicon, SideBranch

BETWEEN, WITHIN = 0, 1

_KEY_FIELDS = [("lexicon", "u4"), ("grammar", "u4"), ("mode", "u4")]
KEY = np.dtype(_KEY_FIELDS, align=True)
NEW_ARC = np.dtype([("ilabel", "i4"), ("olabel", "i4"), ("weight", "f4"), *_KEY_FIELDS], align=True)
# `only_arc` is the grammar's one arc that is left, or SEVERAL.
LOOKAHEAD = np.dtype([("reach", "u4"), ("grammar", "u4"), ("cost", "f4"), ("only_arc", "i4")], align=True)
USED = np.dtype([("records", "i8"), ("states", "i8")], align=True)

_SEVERAL = -1
_LEAST_PROBABILITY, _MOST_PROBABILITY = 1e-12, 1e12


class Composer(NamedTuple):
    """A lexicon and a grammar, and the tables for composing them. Hash tables have a power of two of entries."""

    lexicon: Lexicon
    grammar: Grammar
    branch: SideBranch
    pdfs: Array
    keys: Array
    """For each of the graph's records, the KEY of the state that it is, or that it leads to."""
    slots: Array
    """A hash table of the states' ids."""
    lookaheads: Array
    """A hash table of LOOKAHEAD, in which a new entry replaces the old."""
    new_arcs: Array
    """Room for one state's NEW_ARC, as many as the graph has records."""
    order: Array
    used: Array
    """[1] of USED."""


@inline
def resolve(graph: Graph, composer: Composer, index: int) -> int:
    """Point arc `index` at its state, which is composed if it is new. Returns its id, or UNRESOLVED for no room."""
    keys, slots, used, key = composer.keys, composer.slots, composer.used[0], composer.keys[index]
    prefetch(composer.lexicon.states, signed(key.lexicon))
    slot = _hash(key.lexicon, key.grammar, key.mode, len(slots))
    while slots[slot] != UNRESOLVED and not _is_same(keys[slots[slot] >> 1], key):
        slot = (slot + 1) & (len(slots) - 1)
    if slots[slot] == UNRESOLVED:
        first = used.records + 1
        count, final = _compose_state(composer, key)
        if first + count >= len(keys) or 2 * used.states >= len(slots):
            return UNRESOLVED
        arcs = composer.new_arcs[:count]
        slots[slot] = place_state(graph, used.records, final, arcs)
        place_arcs(graph, first, arcs, composer.pdfs, composer.order)
        _copy_key(keys[used.records], key)
        for position in range(count):
            arc = arcs[composer.order[position]]
            _copy_key(keys[first + position], arc)
            graph.arcs[first + position].next = slots[slot] if _is_same(arc, key) else UNRESOLVED
        used.records, used.states = first + count, used.states + 1
    graph.arcs[index].next = slots[slot]
    return signed(slots[slot])


@inline
def _compose_state(composer: Composer, key: Any) -> tuple[int, float32]:
    """Fill `new_arcs`, as far as they have room. Returns how many arcs the state has, and its final weight."""
    lexicon, grammar, out, count = composer.lexicon, composer.grammar, composer.new_arcs, 0
    branch, beyond = composer.branch, signed(key.lexicon) - len(lexicon.states)
    if beyond >= 0:
        return _add_branch(out, 0, branch, beyond, float32(0)), branch.fst.finals[beyond]
    state, history, owed = lexicon.states[key.lexicon], grammar.states[key.grammar], signed(key.mode) - WITHIN
    end = signed(grammar.states[key.grammar + 1].first)
    paid = _look_ahead(composer, state.reach, key.grammar).cost if key.mode == WITHIN else float32(0)
    if key.mode == BETWEEN:
        for step in grammar.arcs[history.first : history.first_labelled]:
            count = _add(out, count, 0, step.word, step.weight, key.lexicon, step.next, BETWEEN)
    if key.grammar == branch.history and owed <= 0:
        at = _first_not_below(branch.junctions, 0, len(branch.junctions), signed(key.lexicon))
        if at < len(branch.junctions) and branch.junctions[at] == key.lexicon:
            count = _add_branch(out, count, branch, branch.entrances[at], paid)
    for arc in lexicon.arcs[state.first : lexicon.states[key.lexicon + 1].first]:
        sound, weight = arc.transition_id, arc.weight - paid
        if owed > 0:
            if arc.label == owed:
                count = _add(out, count, sound, 0, weight, arc.next, key.grammar, BETWEEN)
            elif arc.label == 0 and (arc.reach == state.reach or _reaches(lexicon.reaches, arc.reach, owed)):
                count = _add(out, count, sound, 0, weight, arc.next, key.grammar, key.mode)
        elif arc.label != 0:
            at = _first_not_below(grammar.labels, signed(history.first_labelled), end, arc.label)
            while at < end and grammar.labels[at] == arc.label:
                step, at = grammar.arcs[at], at + 1
                count = _add(out, count, sound, step.word, weight + step.weight, arc.next, step.next, BETWEEN)
        else:
            ahead = _look_ahead(composer, arc.reach, key.grammar)
            if ahead.only_arc != _SEVERAL:
                step, mode = grammar.arcs[ahead.only_arc], WITHIN + signed(grammar.labels[ahead.only_arc])
                count = _add(out, count, sound, step.word, weight + step.weight, arc.next, step.next, mode)
            elif ahead.cost < np.inf:
                # In this order, a self-loop's weight is exact.
                count = _add(out, count, sound, 0, arc.weight + (ahead.cost - paid), arc.next, key.grammar, WITHIN)
    return count, float32(np.inf) if owed > 0 else state.final + history.final - paid


@inline
def _add_branch(out: Array, count: int, branch: SideBranch, state: int, paid: float32) -> int:
    for arc in branch.fst.arcs[branch.fst.first_arc[state] : branch.fst.first_arc[state + 1]]:
        count = _add(out, count, arc.ilabel, arc.olabel, arc.weight - paid, arc.next, branch.history, BETWEEN)
    return count


@inline
def _add(out: Array, count: int, sound: int, word: int, weight: float, lexicon: int, grammar: int, mode: int) -> int:
    arc = out[min(count, len(out) - 1)]
    arc.ilabel, arc.olabel, arc.weight, arc.lexicon, arc.grammar, arc.mode = sound, word, weight, lexicon, grammar, mode
    return count + 1


@inline
def _look_ahead(composer: Composer, reach: int, history: int) -> Any:
    """The LOOKAHEAD for a reach at a state of the grammar. It lasts until the next call."""
    entry = composer.lookaheads[_hash(reach, history, 0, len(composer.lookaheads))]
    if entry.reach == reach and entry.grammar == history:
        return entry
    grammar, reaches = composer.grammar, composer.lexicon.reaches
    state, total, matches, last = grammar.states[history], 0.0, 0, 0
    at, end = signed(state.first_labelled), signed(grammar.states[history + 1].first)
    bound = signed(reach) + REACH_HEADER
    bounds_end = bound + 2 * reaches[reach]
    # Each list skips ahead to the other's next entry, so the shorter one sets the time.
    while at < end and bound < bounds_end:
        at = _first_not_below(grammar.labels, at, end, reaches[bound])
        if at < end and grammar.labels[at] < reaches[bound + 1]:
            stop = _first_not_below(grammar.labels, at + 1, end, reaches[bound + 1])
            total, matches, last = total + (grammar.sums[stop] - grammar.sums[at]), matches + stop - at, at
            at, bound = stop, bound + 2
        elif at < end:
            passed = _first_not_below(reaches, bound + 2, bounds_end, signed(grammar.labels[at]) + 1)
            bound += (passed - bound) & -2
    can_end = reaches[reach + 1] != 0 and state.final < np.inf
    if can_end:
        total += math.exp(-state.final)
    entry.reach, entry.grammar, entry.only_arc = reach, history, last if matches == 1 and not can_end else _SEVERAL
    entry.cost = -math.log(min(max(total, _LEAST_PROBABILITY), _MOST_PROBABILITY)) if matches or can_end else np.inf
    return entry


@inline
def _reaches(reaches: Array, reach: int, label: int) -> bool:
    """Whether `label` is in one of a reach's ranges: if so, an odd number of their bounds are at most that."""
    first = signed(reach) + REACH_HEADER
    return (_first_not_below(reaches, first, first + 2 * reaches[reach], label + 1) - first) & 1 == 1


@inline
def _first_not_below(values: Array, start: int, end: int, value: int) -> int:
    """A binary search with no branch on the values."""
    size = end - start
    while size > 1:
        half = size >> 1
        start += half if values[unsigned(start + half - 1)] < value else 0
        size -= half
    return start + (size == 1 and values[unsigned(start)] < value)


@inline
def _hash(first: int, second: int, third: int, size: int) -> int:
    mixed = (unsigned(first) << unsigned(32) | unsigned(second)) * unsigned(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> unsigned(32) ^ unsigned(third)) * unsigned(0xD6E8FEB86659FD93)
    return signed(mixed >> unsigned(32)) & (size - 1)


@inline
def _is_same(key: Any, other: Any) -> bool:
    return bool((key.lexicon == other.lexicon) & (key.grammar == other.grammar) & (key.mode == other.mode))


@inline
def _copy_key(target: Any, source: Any) -> None:
    target.lexicon, target.grammar, target.mode = source.lexicon, source.grammar, source.mode
