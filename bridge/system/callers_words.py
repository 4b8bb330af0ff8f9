"""The words of one request: their ids, the caller's spellings of them, and their sounds."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from bridge.errors import InputError, error_context
from bridge.kaldi.symbols import Symbols
from bridge.lattice.word_times import WordAligner
from bridge.lexicon.word_tree import Entry
from bridge.system.speller import Speller, Ways, combinations, in_a_row
from bridge.transcripts.typed_words import known_form
from bridge.transcripts.vocabulary import Terms

# What one of 1000 terms costs where the language model has no history. The terms share one probability, so one of fewer
# costs less. This was chosen on half of the Breton recordings, as the least at which unspoken terms do no harm. A
# term's length and its own cost in the model made no better guide.
_TERM_COST, _USUAL_TERMS, _LEAST_COST = 10.0, 1000, 5.0


class CallersWords:
    """A word that the graph lacks gets an id after the model's own, in the order in which such words come."""

    def __init__(self, speller: Speller, symbols: Symbols, terms: Terms) -> None:
        """Start with a vocabulary's words. One that cannot be said is refused."""
        self._speller, self._symbols, self._terms = speller, symbols, terms
        self._ids: dict[str, int] = {}
        self._next_id = symbols.end
        self.spellings: dict[int, str] = {}
        self.ways: dict[int, Ways] = {}
        for term in terms:
            with error_context(repr(term.text)):
                words = term.text.split()
                for word, ways in (
                    zip(words, _shared_out(speller.read_hint(term.sounds_like), words), strict=True)
                    if term.sounds_like
                    else ()
                ):
                    self.ways.setdefault(
                        self._id_of(word), speller.own_ways(known_form(word, speller.is_known))
                    ).extend(ways)
        self.require(word for term in terms for word in term.text.split())

    def add(self, words: Iterable[str]) -> dict[str, int]:
        """The id of each of some words that can be said."""
        ids = {word: self._id_of(word) for word in words}
        for word, ways in self._speller.ways(w for w, number in ids.items() if number not in self.ways).items():
            self.ways[ids[word]] = ways
        return {word: number for word, number in ids.items() if self.ways[number]}

    def require(self, words: Iterable[str]) -> dict[str, int]:
        """Like `add`, but a word that cannot be said is refused."""
        ids = self.add(words := list(words))
        if unspoken := list(dict.fromkeys(word for word in words if word not in ids)):
            more = f" (nor can {len(unspoken) - 1} more)" * (len(unspoken) > 1)
            raise InputError(
                f"the word {unspoken[0][:60]!r} cannot be added{more}: {self._speller.problem(unspoken[0])}"
            )
        return ids

    def add_own(self, ids: Iterable[int]) -> None:
        """Take some of the model's words too, by id."""
        self.ways |= {n: self._speller.own_ways(self._symbols.word(n)) for n in ids if n not in self.ways}

    def spell(self, number: int) -> str:
        """A word as the caller wrote it, or else as the model does."""
        return self.spellings.get(number) or self._symbols.word(number)

    def timed_by(self, aligner: WordAligner) -> WordAligner:
        """An aligner that knows these words too."""
        return aligner.with_words({n: [list(sounds) for sounds, _ in ways] for n, ways in self.ways.items()})

    def lexicon_entries(self) -> list[Entry]:
        """Each way to say each word."""
        in_word = self._speller.phones.in_word
        return [Entry(in_word(sounds), (n,), cost) for n, ways in self.ways.items() for sounds, cost in ways]

    def favoured_entries(self) -> list[Entry]:
        """Each way to say each term, at a cost that favours it. A phrase's new words may also come alone."""
        terms = dict.fromkeys(tuple(self._ids[word] for word in term.text.split()) for term in self._terms)
        terms |= dict.fromkeys((number,) for number in self.ways if number >= self._symbols.end)
        entries, usual = [], _TERM_COST + math.log(len(terms) / _USUAL_TERMS)
        for ids in terms:
            for sounds, cost in combinations([self.ways[number] for number in ids]):
                phones = list(itertools.chain.from_iterable(map(self._speller.phones.in_word, sounds)))
                entries.append(Entry(phones, ids, cost + max(usual, _LEAST_COST)))
        return entries

    def _id_of(self, word: str) -> int:
        if word not in self._ids:
            known = known_form(word, self._speller.is_known)
            self._ids[word] = number = (known and self._symbols.find(known)) or self._next_id
            self._next_id += number == self._next_id
            self.spellings.setdefault(number, word)
        return self._ids[word]


def _shared_out(hint: Sequence[Ways], words: Sequence[str]) -> Sequence[Ways]:
    """The ways to say each of a term's words. If the hint has another number of words, they share its sounds."""
    if len(hint) == len(words):
        return hint
    shares, found = np.cumsum([0, *map(len, words)]) / sum(map(len, words)), list[Ways]([] for _ in words)
    for sounds, cost in in_a_row(hint):
        if len(sounds) < len(words):
            raise InputError("expected it to sound like at least one phone for each of its words")
        cuts = (np.rint(shares * (len(sounds) - len(words))).astype(int) + np.arange(len(shares))).tolist()
        for ways, (start, end) in zip(found, itertools.pairwise(cuts), strict=True):
            ways.append((sounds[start:end], cost / len(words)))
    return found
