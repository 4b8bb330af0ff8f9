"""A lookahead graph: a lexicon and a grammar, laid out to be composed during the search."""

from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel, signed, unsigned
from bridge.errors import InputError
from bridge.graph.layout import check_fst, check_transition_ids
from bridge.kaldi.fst import ARC, Fst, FstFile, Reachability
from bridge.kaldi.transition_model import TransitionModel

LEXICON_STATE = np.dtype([("first", "u4"), ("final", "f4"), ("reach", "u4")], align=True)
LEXICON_ARC = np.dtype(
    [("next", "u4"), ("weight", "f4"), ("transition_id", "i4"), ("label", "i4"), ("reach", "u4")], align=True
)
GRAMMAR_STATE = np.dtype([("first", "u4"), ("first_labelled", "u4"), ("final", "f4")], align=True)
GRAMMAR_ARC = np.dtype([("next", "u4"), ("weight", "f4"), ("word", "i4")], align=True)

# A reach is the labels that can come next after a state of the lexicon. It is stored as its number of ranges, whether
# a final state can come first, and then each range's first label and end.
REACH_HEADER = 2
# Lookahead only guides the pruning, so it may treat all weights beyond these alike. That keeps its sums precise.
_LOOKAHEAD_WEIGHTS = (-3, 24)
_ANY_LABEL = (1, 0, 1, 2**31 - 1, 0)
_SET_HEADER, _SET_TRAILER = 2, 1


class Lexicon(NamedTuple):
    """HCL: from transition-ids to labels that stand for words."""

    start: int
    states: Array
    """[states + 1] of LEXICON_STATE: its first arc, its final weight, and where its reach lies in `reaches`."""
    arcs: Array
    """LEXICON_ARC, each with its target's reach. Disambiguation symbols have become epsilons."""
    reaches: Array
    """int32. States with the same reach share one copy, and none lies at 0."""
    labels: Array
    """The labels that it has, in rising order."""


class Grammar(NamedTuple):
    """G: from the lexicon's labels to words."""

    start: int
    states: Array
    """[states + 1] of GRAMMAR_STATE. Each has its epsilon arcs first, and the rest in the order of their labels."""
    arcs: Array
    """GRAMMAR_ARC."""
    labels: Array
    """Each arc's input label."""
    sums: Array
    """[arcs + 1] float64: the total probability of all arcs before each, so that a range's is one difference."""


class SideBranch(NamedTuple):
    """More words, with their own costs, which can follow wherever the grammar has no history."""

    fst: Fst
    """Its arcs lead to the lexicon's states or, by the numbers after those, to its own."""
    junctions: Array
    """The lexicon's states that it leaves from, in rising order."""
    entrances: Array
    """Its own state for each of those."""
    history: int
    """The grammar's state."""


_NOTHING = np.empty(0, np.int64)
_NO_BRANCH = SideBranch(Fst(0, np.empty(0, np.float32), _NOTHING, np.empty(0, ARC)), _NOTHING, _NOTHING, -1)


class LookaheadGraph(NamedTuple):
    """A lexicon and a grammar that a search composes as it goes. Any number of searches may share it."""

    lexicon: Lexicon
    grammar: Grammar
    branch: SideBranch = _NO_BRANCH


def prepare_lexicon(file: FstFile, disambiguation: Array, transitions: TransitionModel) -> Lexicon:
    """Lay out HCL. One that has no lookahead is searched as if any label could come next."""
    check_fst(fst := file.fst)
    states, arcs = np.zeros(len(fst.first_arc), LEXICON_STATE), np.empty(len(fst.arcs), LEXICON_ARC)
    states["first"], states["final"][:-1] = fst.first_arc, fst.finals
    arcs["next"], arcs["weight"], arcs["label"] = fst.arcs["next"], fst.arcs["weight"], fst.arcs["olabel"]
    arcs["transition_id"] = np.where(np.isin(fst.arcs["ilabel"], disambiguation), 0, fst.arcs["ilabel"])
    check_transition_ids(arcs["transition_id"], transitions)
    reachability = file.reachability or Reachability(1, np.array(_ANY_LABEL, np.int32))
    places = np.empty(len(fst.finals) if file.reachability else 1, np.uint32)
    reaches, slots = np.zeros(len(reachability.sets) + 1, np.int32), np.zeros(2 * len(places), np.uint32)
    if len(reaches) >= 2**32 or (end := share_reaches(reachability, slots, places, reaches)) < 0:
        raise InputError("it is damaged: its lookahead is cut short, or out of order")
    states["reach"][:-1] = places
    arcs["reach"] = states["reach"][arcs["next"]]
    return Lexicon(fst.start, states, arcs, reaches[:end], np.unique(arcs["label"][arcs["label"] > 0]))


def prepare_grammar(fst: Fst) -> Grammar:
    """Lay out G."""
    check_fst(fst)
    given, numbers = fst.arcs, np.arange(len(fst.finals), dtype=np.int64)
    keys = numbers.repeat(np.diff(fst.first_arc)) << 32 | given["ilabel"]
    if (keys[1:] < keys[:-1]).any():
        order = keys.argsort(kind="stable")
        given, keys = given[order], keys[order]
    states, arcs = np.zeros(len(fst.first_arc), GRAMMAR_STATE), np.empty(len(given), GRAMMAR_ARC)
    states["first"], states["final"][:-1] = fst.first_arc, fst.finals
    states["first_labelled"][:-1] = keys.searchsorted(numbers << 32 | 1)
    arcs["next"], arcs["weight"], arcs["word"] = given["next"], given["weight"], given["olabel"]
    sums = np.zeros(len(arcs) + 1)
    np.cumsum(np.exp(-given["weight"].clip(*_LOOKAHEAD_WEIGHTS)), dtype=float, out=sums[1:])
    return Grammar(fst.start, states, arcs, given["ilabel"].copy(), sums)


@kernel
def share_reaches(reachability: Reachability, slots: Array, places: Array, reaches: Array) -> int:
    """Store each distinct reach once, and give each state's `places`. Returns the end, or -1 for damaged sets."""
    sets, at, end = reachability.sets, 0, 1
    for state in range(len(places)):
        if at + _SET_HEADER > len(sets) or sets[at] < 0 or sets[at + 1] != 0:
            return -1
        size = 2 * signed(sets[at])
        if at + _SET_HEADER + size + _SET_TRAILER > len(sets):
            return -1
        reaches[end], reaches[end + 1], digest, previous = sets[at], 0, unsigned(size), 0
        for offset in range(size):
            bound = sets[at + _SET_HEADER + offset]
            if bound < previous:
                return -1
            reaches[end + 1] ^= bound <= reachability.final_label  # within a range, an odd number of bounds are
            reaches[end + REACH_HEADER + offset], previous = bound, bound
            digest = (digest + unsigned(bound)) * unsigned(0x9E3779B97F4A7C15)
        slot = signed((digest >> unsigned(32)) % unsigned(len(slots)))
        while slots[slot] and not _is_same(reaches, signed(slots[slot]), end, REACH_HEADER + size):
            slot = (slot + 1) % len(slots)
        if not slots[slot]:
            slots[slot] = end
            end += REACH_HEADER + size
        places[state] = slots[slot]
        at += _SET_HEADER + size + _SET_TRAILER
    return end


@inline
def _is_same(values: Array, first: int, second: int, size: int) -> bool:
    offset = 0
    while offset < size and values[first + offset] == values[second + offset]:
        offset += 1
    return offset == size
