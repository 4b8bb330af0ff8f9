"""The language model that Vosk makes of a grammar: a bigram of its sentences, in which any order of words can occur."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from bridge.graph.lookahead import Grammar, prepare_grammar
from bridge.kaldi.fst import ARC, Fst, running_total

_END = 0
# Half of each history's probability is kept for backing off, also where there is nothing to back off to.
_HALF = math.log(2)


def bigram_grammar(sentences: Sequence[Sequence[int]], labels: Mapping[int, int]) -> Grammar:
    """The grammar of some sentences of word ids. `labels` has what the lexicon calls each of their words."""
    states = {word: state for state, word in enumerate([_END, *labels])}
    followers: list[Counter[int]] = [Counter() for _ in states]
    for ids in ([*sentence, _END] for sentence in sentences):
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
