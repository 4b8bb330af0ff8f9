"""The grammar for a list of phrases.

It takes any number of phrases, one after another. Between them it takes other speech too, as a loop of the model's
commonest words and the list's own, which all come out as the unknown word. Without that rival, any sound would be
forced onto the nearest phrase.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bridge.arrays import Array
from bridge.graph.lookahead import Grammar, prepare_grammar
from bridge.kaldi.fst import ARC, Fst, running_total
from bridge.kaldi.symbols import Symbols
from bridge.transcripts.typed_words import UNKNOWN_WORDS, IsKnown, respelled

UNKNOWN_ID = 2**31 - 1
BETWEEN_PHRASES_COST = 1.0
"""If a path that is not within a phrase costs at most this much more than the best, an utterance may end there."""
# Other speech has only some words and no history to predict them, so each is made cheaper. A change from phrases to
# other speech costs extra. On the demo's recordings, these give about as many missed phrases as false ones.
_OTHER_WORD_BONUS, _CHANGE_COST = 2.0, 4.0
_RAREST_COST = 15.0
_BETWEEN_PHRASES, _BEFORE_OTHER_WORD, _AFTER_OTHER_WORD = range(3)


def unknown_word(symbols: Symbols) -> str:
    """How the model spells it."""
    return next((word for word in UNKNOWN_WORDS if symbols.find(word) is not None), UNKNOWN_WORDS[0])


def phrase_grammar(sentences: Sequence[Sequence[int]], label_of: Mapping[int, int], costs: Array) -> Grammar:
    """The grammar in which every sentence of word ids is equally likely. It gives UNKNOWN_ID for other speech.

    `label_of` has what the lexicon calls their words and the commonest others, and `costs` is in the same order.
    """
    is_listed = np.isin(list(label_of), [word for sentence in sentences for word in sentence])
    phrase_cost = math.log(len(sentences) or 1)
    # So a whole phrase always costs less as itself than as other speech.
    costs = np.maximum(costs.clip(max=_RAREST_COST) - _OTHER_WORD_BONUS, is_listed * phrase_cost)
    others = zip(label_of.values(), costs.tolist(), strict=True)
    states = [
        [(0, 0, _CHANGE_COST, _BEFORE_OTHER_WORD)],
        [(label, UNKNOWN_ID, cost, _AFTER_OTHER_WORD) for label, cost in others],
        [(0, 0, 0.0, _BETWEEN_PHRASES), (0, 0, 0.0, _BEFORE_OTHER_WORD)],
    ]
    children: dict[tuple[int, int], int] = {}
    for sentence in sentences:
        state, cost = _BETWEEN_PHRASES, phrase_cost
        *first, last = sentence
        for word in first:
            if (state, word) not in children:
                children[state, word] = len(states)
                states[state].append((label_of[word], word, cost, len(states)))
                states.append([])
            state, cost = children[state, word], 0.0
        states[state].append((label_of[last], last, cost, _BETWEEN_PHRASES))
    finals = np.full(len(states), np.inf, np.float32)
    finals[_BETWEEN_PHRASES] = 0
    arcs = np.array([arc for arcs in states for arc in arcs], ARC)
    fst = Fst(_BETWEEN_PHRASES, finals, running_total(np.array(list(map(len, states)))), arcs)
    return prepare_grammar(fst)


def split_sentences(phrase: str, is_known: IsKnown) -> Iterator[tuple[str, ...]]:
    """A phrase's words as the model spells them.

    Vosk's lists have the unknown word where other speech may come. That may always come between phrases, so what
    stands on each side of it is a phrase.
    """
    words = (word for typed in phrase.split() for word in respelled(typed, is_known))
    runs = itertools.groupby(words, UNKNOWN_WORDS.__contains__)
    return (tuple(run) for is_unknown, run in runs if not is_unknown)
