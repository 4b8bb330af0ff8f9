"""What a grammar's file says of its words, which a list of phrases needs in order to stand in for it."""

from typing import NamedTuple, Self

import numpy as np

from bridge.arrays import Array
from bridge.graph.lookahead import Grammar

_COMMON_WORDS = 2000


class Vocabulary(NamedTuple):
    """The words of a grammar. Each array has an item for each."""

    words: Array
    """int32 ids, in rising order."""
    labels: Array
    """int32: what the lexicon calls the word."""
    costs: Array
    """float32: its cost with no history; inf if it has none."""
    common: Array
    """int64: the positions of the likeliest words only."""

    @classmethod
    def of(cls, grammar: Grammar) -> Self:
        """The state with the most arcs is taken for the one with no history, as it is in a backoff model."""
        is_word = (grammar.labels != 0) & (grammar.arcs["word"] != 0)
        words, places = np.unique(grammar.arcs["word"][is_word], return_index=True)
        widest = np.diff(grammar.states["first"]).argmax()
        span = slice(*grammar.states["first"][widest : widest + 2])
        unigrams, costs = grammar.arcs[span][is_word[span]], np.full(len(words), np.inf, np.float32)
        costs[words.searchsorted(unigrams["word"])] = unigrams["weight"]
        return cls.with_costs(words, grammar.labels[is_word][places], costs)

    @classmethod
    def with_costs(cls, words: Array, labels: Array, costs: Array) -> Self:
        """The vocabulary of those words."""
        return cls(words, labels, costs, costs.argsort(kind="stable")[:_COMMON_WORDS])

    def look_up(self, words: Array) -> tuple[Array, Array]:
        """Their labels and costs. A word that the grammar lacks has its id as its label if the others do; else 0."""
        places = self.words.searchsorted(words)
        is_known = np.append(self.words, -1)[places] == words
        labels = words.copy() if np.array_equal(self.words, self.labels) else np.zeros_like(words)
        costs = np.full(len(words), np.inf)
        labels[is_known], costs[is_known] = self.labels[places[is_known]], self.costs[places[is_known]]
        return labels, costs
