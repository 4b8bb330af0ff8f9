"""The grammar for a list of phrases.

It takes any number of phrases, one after another. Between them it takes other speech too, as a loop of the model's
commonest words and the list's own, which all come out as the unknown word. Without that rival, any sound would be
forced onto the nearest phrase.
"""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge.errors import InputError
from bridge.graph.lookahead import Grammar, Lexicon, prepare_grammar
from bridge.graph.vocabulary import Vocabulary
from bridge.kaldi.fst import ARC, Fst, running_total
from bridge.kaldi.symbols import Symbols
from bridge.transcripts.phrase_lists import Phrases

UNKNOWN_ID = 2**31 - 1
BETWEEN_PHRASES_COST = 1.0
"""If a path that is not within a phrase costs at most this much more than the best, an utterance may end there."""
_UNKNOWN_WORDS = ("[unk]", "<unk>", "<UNK>")
# Other speech has only some words and no history to predict them, so each is made cheaper. A change from phrases to
# other speech costs extra. On the demo's recordings, these give about as many missed phrases as false ones.
_OTHER_WORD_BONUS, _CHANGE_COST = 2.0, 4.0
_RAREST_COST = 15.0
_BETWEEN_PHRASES, _BEFORE_OTHER_WORD, _AFTER_OTHER_WORD = range(3)
_MOST_NAMED = 5


class PhraseGrammar(NamedTuple):
    """A grammar that accepts a list of phrases. It gives the ids of their words, and UNKNOWN_ID for other speech."""

    grammar: Grammar
    other_words: list[int]
    """The ids of the words that come out as UNKNOWN_ID."""


def unknown_word(symbols: Symbols) -> str:
    """How the model spells it."""
    return next((word for word in _UNKNOWN_WORDS if symbols.find(word) is not None), _UNKNOWN_WORDS[0])


def phrase_grammar(phrases: Phrases, symbols: Symbols, vocabulary: Vocabulary, lexicon: Lexicon) -> PhraseGrammar:
    """The grammar in which every phrase is equally likely."""
    sentences = sorted({sentence for phrase in phrases for sentence in _sentences(phrase, symbols)})
    ids = {word: _find(symbols, word) for word in dict.fromkeys(word for sentence in sentences for word in sentence)}
    listed = np.array(list(ids.values()), np.int32)
    words = np.union1d(np.append(listed, _find(symbols, unknown_word(symbols))), vocabulary.words[vocabulary.common])
    labels, costs = vocabulary.look_up(words)
    is_spoken = np.append(lexicon.labels, -1)[lexicon.labels.searchsorted(labels)] == labels
    words, labels, costs = words[is_spoken], labels[is_spoken], costs[is_spoken].clip(max=_RAREST_COST)
    label_of = dict(zip(words.tolist(), labels.tolist(), strict=True))
    if lacking := [word for word, number in ids.items() if number not in label_of]:
        raise InputError(_lacking(lacking))

    phrase_cost = math.log(len(sentences) or 1)
    # So a whole phrase always costs less as itself than as other speech.
    costs = np.maximum(costs - _OTHER_WORD_BONUS, np.isin(words, listed) * phrase_cost)
    others = zip(label_of.values(), costs.tolist(), strict=True)
    states = [
        [(0, 0, _CHANGE_COST, _BEFORE_OTHER_WORD)],
        [(label, UNKNOWN_ID, cost, _AFTER_OTHER_WORD) for label, cost in others],
        [(0, 0, 0.0, _BETWEEN_PHRASES), (0, 0, 0.0, _BEFORE_OTHER_WORD)],
    ]
    children: dict[tuple[int, int], int] = {}
    for sentence in sentences:
        state, cost = _BETWEEN_PHRASES, phrase_cost
        *first, last = (ids[word] for word in sentence)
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
    return PhraseGrammar(prepare_grammar(fst), list(label_of))


def _sentences(phrase: str, symbols: Symbols) -> Iterator[tuple[str, ...]]:
    """A phrase's words as the model spells them.

    Vosk's lists have the unknown word where other speech may come. That may always come between phrases, so what
    stands on each side of it is a phrase.
    """
    words = (word for typed in phrase.split() for word in _respelled(typed, symbols))
    runs = itertools.groupby(words, _UNKNOWN_WORDS.__contains__)
    return (tuple(run) for is_unknown, run in runs if not is_unknown)


def _respelled(typed: str, symbols: Symbols) -> list[str]:
    """The model's words for one as people type it, with capitals and punctuation. One that it lacks stays as typed."""
    if _find(symbols, typed):
        return [typed]
    if unknown := next((word for word in _UNKNOWN_WORDS if _without_marks(typed, "[]").lower() == word), None):
        return [unknown]
    straight = typed.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    curly = typed.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")
    forms = [_without_marks(form, kept) for form in (typed, straight, curly) for kept in (form, "'", "")]
    cased = (case(form) for form in forms for case in (str, str.lower, str.upper, str.capitalize))
    if known := next((form for form in cased if _find(symbols, form)), None):
        return [known]
    pieces = [piece for piece in re.split(r"[-\u2010-\u2015/,;、。\uff0c]", forms[2]) if piece]
    words = [word for piece in pieces for word in _respelled(piece, symbols)] if pieces != [forms[2]] else [typed]
    return words if all(_find(symbols, word) for word in words) else [typed]


def _without_marks(word: str, kept: str) -> str:
    """`word` without the punctuation at its ends, apart from those in `kept` and those that are spoken."""
    marks = (mark for mark in word if unicodedata.category(mark)[0] == "P" and mark not in kept + "#%&*@")
    return word.strip("".join(marks))


def _find(symbols: Symbols, word: str) -> int:
    """The id of a word, with its accents composed or not; 0 if it has none. A disambiguation symbol is no word."""
    spellings = (word, unicodedata.normalize("NFC", word), unicodedata.normalize("NFD", word))
    number = next(filter(None, map(symbols.find, spellings)), 0)
    return number if 0 < number < UNKNOWN_ID and not re.fullmatch(r"#[0-9]+", word) else 0


def _lacking(words: list[str]) -> str:
    named = ", ".join(repr(word[:60]) for word in words[:_MOST_NAMED])
    more = f" and {len(words) - _MOST_NAMED} more" if len(words) > _MOST_NAMED else ""
    return f"the model has no word {named}{more}: expected only words that it knows"
