"""The words with the fewest expected errors in a lattice, and how sure each is.

This is the minimum Bayes risk decoding of Xu, Povey, Mangu and Zhu (2011). The lattice is aligned to a hypothesis by
edit distance, which gives each of its slots a distribution of words; the likeliest of each make the next hypothesis.
"""

import math
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel
from bridge.lattice.lattice import Lattice
from bridge.lattice.paths import CheapestPaths, path_words, total_costs

_MOST_ROUNDS = 20
# Added to an insertion, so that a word goes into an empty slot rather than between two slots.
_INSERTION_TIE = 1e-5
_MATCH, _INSERT, _DELETE = range(3)


class ConsensusWord(NamedTuple):
    """A word, its posterior probability, and the best path that has it there."""

    word: int
    confidence: float
    path: list[int]
    position: int
    """Among the words of `path`."""


class _Arcs(NamedTuple):
    """More fields for a lattice's arcs."""

    words: Array
    """Numbered from 1 within this lattice; 0 for none."""
    shares: Array
    """Of the probability that reaches the arc's target."""
    through_costs: Array


class _Slots(NamedTuple):
    """A hypothesis of Q slots, and what the lattice puts in them. Slot 0 stands for the start."""

    words: Array
    """[Q + 1]."""
    posteriors: Array
    """[Q + 1, words + 1]."""
    best_arcs: Array
    """[Q + 1, words + 1]: the arc with the cheapest path among those that add to the posterior; else -1."""


def consensus(lattice: Lattice, costs: Array) -> list[ConsensusWord]:
    """The words with the fewest expected errors. `costs` are the arcs' negative log-probabilities, as float64."""
    paths = CheapestPaths(lattice, costs)
    if not (best := paths.best):
        return []
    vocabulary, slots, chosen = _refine(lattice, costs, paths, best)
    found = []
    for slot in np.flatnonzero(chosen):
        word, arc = chosen[slot], int(slots.best_arcs[slot, chosen[slot]])
        path = best if arc in best else paths.through(arc)
        position = len(path_words(lattice, path[: path.index(arc)]))
        found.append(
            ConsensusWord(int(vocabulary[word]), min(float(slots.posteriors[slot, word]), 1.0), path, position)
        )
    return found


def consensus_words(lattice: Lattice) -> tuple[int, ...]:
    """Only the words of `consensus`, for a lattice that has a path, at its own costs."""
    paths = CheapestPaths(lattice, costs := total_costs(lattice))
    vocabulary, _, chosen = _refine(lattice, costs, paths, paths.best)
    return tuple(vocabulary[chosen[chosen > 0]].tolist())


def _refine(lattice: Lattice, costs: Array, paths: CheapestPaths, best: list[int]) -> tuple[Array, _Slots, Array]:
    """Improve on the `best` path. Returns the lattice's words, the last slots, and each slot's likeliest word."""
    labels = np.maximum(lattice.arcs["label"], 0)
    vocabulary = np.union1d(labels, [0])
    arcs = _Arcs(np.searchsorted(vocabulary, labels), np.zeros(len(costs)), paths.through_costs)
    _find_shares(lattice, costs, np.full(lattice.state_count, np.inf), arcs.shares)
    chosen = np.searchsorted(vocabulary, path_words(lattice, best))
    for _ in range(_MOST_ROUNDS):
        # An empty slot on each side of each word makes room for words that the hypothesis lacks.
        words = np.zeros(2 * np.count_nonzero(chosen) + 2, np.int64)
        words[2::2] = chosen[chosen > 0]
        shape = len(words), len(vocabulary)
        slots = _Slots(words, np.zeros(shape), np.full(shape, -1, np.int64))
        distances, weights = np.zeros((2, lattice.state_count, len(words)))
        _align(lattice, arcs, slots, distances, weights, np.empty(len(words)), np.empty(len(words), np.int8))
        chosen = slots.posteriors.argmax(axis=1)
        if (chosen == words).all():
            break
    return vocabulary, slots, chosen


@kernel
def _find_shares(lattice: Lattice, costs: Array, totals: Array, shares: Array) -> None:
    """Find each arc's share of the paths into its end. `totals` go from inf to each state's cost of being reached."""
    totals[0] = 0
    for state in range(len(totals)):
        for arc in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            target, cost = lattice.arcs[arc].next, totals[state] + costs[arc]
            if cost < np.inf:
                totals[target] = min(totals[target], cost) - math.log(1 + math.exp(-abs(totals[target] - cost)))
    for state in range(len(totals)):
        for arc in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            if totals[state] + costs[arc] < np.inf:
                shares[arc] = math.exp(totals[lattice.arcs[arc].next] - totals[state] - costs[arc])


@inline
def _extend(before: Array, word: int, slots: Array, after: Array, edits: Array) -> None:
    """From the edit distances to each prefix of `slots` before a word, those after it, and each one's last edit."""
    insertion = 1 + _INSERTION_TIE if word else 0.0
    after[0], edits[0] = before[0] + insertion, _INSERT
    for slot in range(1, len(slots)):
        distance, edit = before[slot - 1] + (word != slots[slot]), _MATCH
        if before[slot] + insertion < distance:
            distance, edit = before[slot] + insertion, _INSERT
        if after[slot - 1] + (slots[slot] != 0) < distance:
            distance, edit = after[slot - 1] + (slots[slot] != 0), _DELETE
        after[slot], edits[slot] = distance, edit


@kernel
def _align(
    lattice: Lattice, arcs: _Arcs, slots: _Slots, distances: Array, weights: Array, row: Array, edits: Array
) -> None:
    """Fill `slots`. `distances` and `weights` are [states, Q + 1] of zeros; `row` and `edits` are room for Q + 1.

    Going forward, each state gets its expected edit distance to each prefix of the hypothesis. Going back, the
    probability is handed along the edits that gave those distances.
    """
    last = len(slots.words) - 1
    for slot in range(1, last + 1):
        distances[0, slot] = distances[0, slot - 1] + (slots.words[slot] != 0)
    for state in range(len(distances)):
        for arc in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            _extend(distances[state], arcs.words[arc], slots.words, row, edits)
            target, share = distances[lattice.arcs[arc].next], arcs.shares[arc]
            for slot in range(last + 1):
                target[slot] += share * row[slot]
    weights[len(weights) - 1, last] = 1
    for state in range(len(distances) - 1, -1, -1):
        for arc in range(lattice.first_arc[state], lattice.first_arc[state + 1]):
            word, target, carried = arcs.words[arc], weights[lattice.arcs[arc].next], 0.0
            _extend(distances[state], word, slots.words, row, edits)
            for slot in range(last, -1, -1):
                weight, carried = carried + arcs.shares[arc] * target[slot], 0.0
                if edits[slot] == _INSERT:
                    weights[state, slot] += weight
                elif edits[slot] == _DELETE:
                    slots.posteriors[slot, 0] += weight
                    carried = weight
                elif weight > 0:
                    weights[state, slot - 1] += weight
                    slots.posteriors[slot, word] += weight
                    best = slots.best_arcs[slot, word]
                    if best < 0 or arcs.through_costs[arc] < arcs.through_costs[best]:
                        slots.best_arcs[slot, word] = arc
    carried = 0.0
    for slot in range(last, 0, -1):
        carried += weights[0, slot]
        slots.posteriors[slot, 0] += carried
