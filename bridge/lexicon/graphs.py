"""The two uses of a tree of words: as a lexicon for any grammar, and as a branch off a model's own graph."""

from collections.abc import Sequence

import numpy as np

from bridge.arrays import spans
from bridge.graph.branch import Branch
from bridge.graph.lookahead import Lexicon, prepare_lexicon
from bridge.kaldi.fst import FstFile, Reachability, running_total
from bridge.kaldi.symbols import SymbolTable
from bridge.lexicon.paths import Junctions
from bridge.lexicon.word_tree import NO_NODE, Acoustics, Boundary, Entry, WordTree

_ANY_LABEL_END = 2**31 - 1
# About what the end of a sentence costs in a language model.
_END_COST = 4.0
# A model with thousands of tokens has a junction for each. The widest are enough.
_MOST_JUNCTIONS = 4096


def spell_lexicon(acoustics: Acoustics, entries: Sequence[Entry]) -> Lexicon:
    """A lexicon whose labels are the entries' words, with lookahead."""
    lasts = sorted({*acoustics.silences, *(entry.phones[-1] for entry in entries)})
    firsts = sorted({entry.phones[0] for entry in entries}) if acoustics.contexts.sees_right else [0]
    boundaries, exits = [Boundary(0)], dict[int, dict[int, int]]()
    for last in lasts:
        exits[last] = {first: len(boundaries) + index for index, first in enumerate(firsts)}
        boundaries += [Boundary(last, [first] if first else None) for first in firsts]
    (tree := WordTree(acoustics, entries, boundaries, exits.__getitem__, 0)).pause_from(0)
    file = FstFile(tree.as_fst(pushes=False), SymbolTable.of([], []), _reachability(tree))
    return prepare_lexicon(file, np.empty(0, np.int32), acoustics.transitions)


def _reachability(tree: WordTree) -> Reachability:
    """The words below each state's node. From a state outside the tree, any word or the end may come."""
    (nodes, words), parents = np.array(tree.leaves, np.int64).reshape(-1, 2).T, np.array(tree.parents)
    pairs = [nodes[:0]]
    while len(nodes):
        pairs.append(nodes << 32 | words)
        nodes, words = parents[nodes][parents[nodes] != NO_NODE], words[parents[nodes] != NO_NODE]
    keys = np.unique(np.concatenate(pairs))
    starts, ends = keys[np.diff(keys, prepend=-2) != 1], keys[np.diff(keys, append=-2) != 1] + 1
    ranges = np.column_stack([np.append(1, starts), np.append(_ANY_LABEL_END, ends)]) & 0xFFFFFFFF
    bounds = np.append(0, starts >> 32).searchsorted(np.arange(len(parents) + 1))
    counts = np.diff(bounds)[tree.nodes]
    places = running_total(2 * counts + 3)
    (sets := np.zeros(places[-1], np.int32))[places[:-1]] = counts
    sets[spans(places[:-1] + 2, 2 * counts)[1]] = ranges.ravel()[spans(2 * bounds[tree.nodes], 2 * counts)[1]]
    return Reachability(_ANY_LABEL_END - 1, sets)


def spell_branch(acoustics: Acoustics, entries: Sequence[Entry], junctions: Junctions) -> Branch:
    """Paths for the entries, from each of a graph's junctions and back to them."""
    contexts, count = acoustics.contexts, min(len(junctions.states), _MOST_JUNCTIONS)
    lefts, begun = junctions.lefts[:count].tolist(), {entry.phones[0] for entry in entries}
    firsts: list[set[int]] = [set() for _ in lefts]
    by_left: dict[int, dict[int, int]] = {}
    for owner, first in sorted(zip(junctions.owners.tolist(), junctions.firsts.tolist(), strict=True)):
        if owner < count:
            firsts[owner].add(first)
            by_left.setdefault(lefts[owner], {}).setdefault(first if contexts.sees_right else 0, owner)
    for exits in by_left.values():  # a phone that begins none of the graph's own words there goes with the widest
        firsts[min(exits.values())] |= begun - exits.keys()
    boundaries = list(map(Boundary, lefts, firsts, junctions.offsets.tolist()))
    known = sorted(by_left.keys() - {0}) or [0]
    tree = WordTree(acoustics, entries, boundaries, lambda last: by_left[contexts.most_alike(last, known)], _END_COST)
    return Branch(tree.as_fst(pushes=True), junctions.states[:count], junctions.records[:count])
