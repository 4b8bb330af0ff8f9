"""The language model that Vosk makes of a grammar: a bigram of its sentences, in which any order of words can occur."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from bridge.graph.lookahead import Grammar, prepare_grammar
from bridge.kaldi.fst import ARC, Fst, running_total

log = logging.getLogger(__name__)

_END = 0
# Half of each history's probability is kept for backing off, also where there is nothing to back off to.
_HALF = math.log(2)
_MOST_NAMED = 5

WordAndLabel = tuple[int, int]
"""A word's id, and what the lexicon calls it."""


def bigram_grammar(sentences: Iterable[str], find: Callable[[str], WordAndLabel | None]) -> Grammar:
    """The grammar of those words in `sentences` that `find` knows. The others are dropped, with a warning."""
    split = [sentence.split() for sentence in sentences]
    known = {word: find(word) for word in dict.fromkeys(itertools.chain.from_iterable(split))}
    if lacking := [word for word, found in known.items() if not found]:
        named = ", ".join(repr(word[:60]) for word in lacking[:_MOST_NAMED])
        log.warning("Ignoring %d of the grammar's words, which the model lacks: %s", len(lacking), named)
    labels = dict(filter(None, known.values()))
    states = {word: state for state, word in enumerate([_END, *labels])}
    followers: list[Counter[int]] = [Counter() for _ in states]
    for sentence in split:
        ids = [*(found[0] for found in map(known.get, sentence) if found), _END]
        followers[0].update(ids)
        for word, following in itertools.pairwise(ids):
            followers[states[word]][following] += 1
    finals, arcs = np.full(len(states), np.inf, np.float32), []
    for state, counts in enumerate(followers):
        total = counts.total()
        costs = {word: _HALF - math.log(count / total) for word, count in counts.items()}
        finals[state] = costs.pop(_END, np.inf)
        arcs.append([(0, 0, _HALF, 0)] * bool(state) + [(labels[w], w, cost, states[w]) for w, cost in costs.items()])
    flat = np.array(list(itertools.chain.from_iterable(arcs)), ARC)
    return prepare_grammar(Fst(0, finals, running_total(np.array(list(map(len, arcs)))), flat))
