"""The grammar for aligning a known text: reading on is free, and skips, jumps and other speech have costs."""

from collections.abc import Sequence

import numpy as np

from bridge.arrays import Array
from bridge.graph.lookahead import Grammar, prepare_grammar
from bridge.kaldi.fst import ARC, Fst, running_total

OTHER_SPEECH = 2**31 - 3
"""The label and the word of one phone of speech that the text lacks."""

# These were chosen on half of the Breton recordings.
_SKIP_COSTS = (9.0, 12.0)
_LEAVING_COST, _OTHER_COST, _ASIDE_COST = 5.0, 1.7, 8.0
_JUMP_COST, _BACKWARD_COST, _COST_A_DOUBLING = 4.0, 6.0, 0.5
_AIM_WORDS, _AIMED_COST = 12, 2.0
# A common word would lead to so many places that they crowd out the right one. The word after it will do as well.
_MOST_JUMPS_A_WORD = 4


def text_grammar(labels: Array, window: range, position: int, anchor: int, aims: Sequence[int] = ()) -> Grammar:
    """The grammar for the words of a text in `window`, when the next one is at `position`.

    A jump costs less the nearer it lands to there or to the `anchor`, and least a little before one of `aims`.
    `labels` are what the lexicon calls each word. A word is given as its place in the text, counted from 1.
    """
    count, places = len(window), np.arange(window.start, window.stop)
    states, away, parts = np.arange(count + 1), count + 1, []
    asides = states + away + 1  # other speech that keeps the place

    def add(
        source: Array | int, label: Array | int, word: Array | int, cost: Array | float, target: Array | int
    ) -> None:
        columns: Sequence[Array] = np.broadcast_arrays(np.atleast_1d(source), label, word, cost, target)
        arcs = np.empty(len(columns[0]), ARC)
        arcs["ilabel"], arcs["olabel"], arcs["weight"], arcs["next"] = columns[1:]
        parts.append((columns[0], arcs))

    for skipped, cost in enumerate((0.0, *_SKIP_COSTS)):
        add(
            states[: max(count - skipped, 0)],
            labels[places[skipped:]],
            places[skipped:] + 1,
            cost,
            states[skipped + 1 :],
        )
    add(states, OTHER_SPEECH, OTHER_SPEECH, _ASIDE_COST, asides)
    add(asides, OTHER_SPEECH, OTHER_SPEECH, _OTHER_COST, asides)
    add(asides, 0, 0, 0, states)
    add(states, 0, 0, _LEAVING_COST, away)
    add(away, OTHER_SPEECH, OTHER_SPEECH, _OTHER_COST, away)
    distances = places - np.array([[position], [anchor]])
    jumps = (_JUMP_COST + _COST_A_DOUBLING * np.log2(1 + abs(distances)) + _BACKWARD_COST * (distances < 0)).min(axis=0)
    for aim in aims:
        jumps[(aim - _AIM_WORDS <= places) & (places <= aim)] = _AIMED_COST
    order = np.lexsort((jumps, labels[places]))
    near = order[np.arange(count) - labels[places[order]].searchsorted(labels[places[order]]) < _MOST_JUMPS_A_WORD]
    add(away, labels[places[near]], places[near] + 1, jumps[near], near + 1)
    sources = np.concatenate([source for source, _ in parts])
    arcs = np.concatenate([arcs for _, arcs in parts])[sources.argsort(kind="stable")]
    finals = np.zeros(asides[-1] + 1, np.float32)
    return prepare_grammar(Fst(position - window.start, finals, running_total(np.bincount(sources)), arcs))
