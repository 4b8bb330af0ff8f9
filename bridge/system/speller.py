"""How a system says words: its own, and those that a caller brings."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from bridge.ctc.spelling import Spelling, spell
from bridge.errors import InputError
from bridge.graph.vocabulary import Vocabulary
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import read_map
from bridge.lattice.word_times import WordAligner
from bridge.lexicon.contexts import WIDER, Contexts
from bridge.lexicon.phones import INTERNAL, NONWORD, PhoneSet, Sounds
from bridge.lexicon.recovered import GraphSource, recover
from bridge.lexicon.word_tree import Acoustics
from bridge.system.setup import DecodeSetup
from bridge.transcripts.typed_words import known_form, respelled

# A guess at a word's sounds is kept if it costs at most this much more than the best.
_MOST_WAYS, _GUESS_BEAM, _LONGEST_WORD = 4, 3.0, 100
_REMEDY = "; after a tab in a vocabulary, say what it sounds like"

Ways = list[tuple[Sounds, float]]
"""The ways to say something, each with its cost above the best."""


class Speller:
    """A system's phones, pronunciations and letter-to-sound rules. Any number of threads may use it."""

    def __init__(
        self,
        setup: DecodeSetup,
        source: GraphSource,
        symbols: Symbols,
        aligner: WordAligner,
        vocabulary: Vocabulary | None,
    ) -> None:
        """Recover them from `source`. A lookahead graph's `vocabulary` has the costs of its words."""
        self._setup, self._symbols, self.aligner, transitions = setup, symbols, aligner, setup.transitions
        self._alphabet = setup.ctc.alphabet if setup.ctc and not setup.ctc.has_lexicon else None
        self.phones = phones = _phone_set(setup, aligner)
        self.recovered = found = recover(source, transitions, phones, symbols, aligner, learns=not self._alphabet)
        contexts, costs = Contexts(found.neighbours, transitions, phones), transitions.costs(1, found.loop_scale)
        self.acoustics = Acoustics(transitions, phones, contexts, costs * (not setup.ctc), found.silences.tolist())
        words, firsts = np.unique(found.pronunciations.words, return_index=True)
        own = found.pronunciations.costs[firsts]
        self.vocabulary = vocabulary or Vocabulary.with_costs(words, words, own + np.logaddexp.reduce(-own))

    def is_known(self, word: str) -> bool:
        """Whether the graph shows how to say a word with just this spelling."""
        return bool(self.own_ways(word))

    def own_ways(self, word: str) -> Ways:
        """The graph's ways to say a word."""
        return [(way, 0.0) for way in self.recovered.pronunciations.find(self._symbols.find(word) or 0)[:_MOST_WAYS]]

    def ways(self, words: Iterable[str]) -> dict[str, Ways]:
        """The ways to say typed words. Those that `problem` finds one with have none."""
        parts = {word: respelled(word, self.is_known) for word in words}
        found = {part: self.own_ways(part) for part in itertools.chain.from_iterable(parts.values())}
        guessed = [part for part, ways in found.items() if not (ways or self._problem(part))]
        if self._alphabet:
            found |= {each.word: self._token_ways(each) for each in spell(list(found), self._alphabet)}
        else:
            found |= zip(guessed, self.recovered.rules.guess(guessed, _MOST_WAYS, _GUESS_BEAM), strict=True)
        return {word: in_a_row([found[part] for part in each]) for word, each in parts.items()}

    def problem(self, word: str) -> str:
        """Why a typed word has no ways to say it."""
        parts = (part for part in respelled(word, self.is_known) if not self.is_known(part))
        return next(filter(None, map(self._problem, parts)), "its letters make no sound") + _REMEDY * (
            not self._refusal
        )

    def read_hint(self, hint: str) -> list[Ways]:
        """The ways to say each word of what something sounds like; or its `/p h o n e s/`, as one word."""
        if self._refusal:
            raise InputError(self._refusal)
        if not (hint.startswith("/") and hint.endswith("/") and len(hint) > 2):
            found = self.ways(words := hint.split())
            if unspoken := next((word for word in words if not found[word]), None):
                raise InputError(f"it sounds like {unspoken!r}, but {self.problem(unspoken)}")
            return [found[word] for word in words]
        sounds = {name: sound for sound, name in self.names.items() if self.phones.places[sound] != NONWORD}
        if unknown := [name for name in hint[1:-1].split() or [""] if not known_form(name, sounds.get)]:
            raise InputError(f"the model has no phone {unknown[0]!r}: expected some of {' '.join(sounds)[:400]}")
        return [[(tuple(sounds[known_form(name, sounds.get)] for name in hint[1:-1].split()), 0.0)]]

    @functools.cached_property
    def names(self) -> Mapping[int, str]:
        """The name of each sound. With no fitting phones.txt, it is the letter that most often makes it, numbered."""
        setup, sounds = self._setup, np.unique(self.phones.sounds[self._setup.transitions.phones])[1:].tolist()
        if setup.ctc:
            return {sound: setup.ctc.alphabet.tokens[column] for column, sound in self._token_sounds.items()}
        folders = (setup.graph, setup.model_folder.path, setup.transition_model.parent)
        for path in filter(Path.exists, (folder / "phones.txt" for folder in folders)):
            listed = {number: name for name, number in read_map(path).items()}
            found = {sound: listed.get(str(sound), "#") for sound in sounds}
            # A published folder may hold another model's list, since Vosk never reads it.
            if all(name[0] != "#" and name.endswith("_B") == self.phones.begins[s] for s, name in found.items()):
                return {sound: name.removesuffix("_B") for sound, name in found.items()}
        letters, uses = (
            self.recovered.rules.usual_letters(),
            np.bincount(self.recovered.pronunciations.sounds, minlength=max(sounds) + 1),
        )
        names, taken = {}, Counter[str]()
        for sound in sorted(sounds, key=lambda sound: -uses[sound]):
            taken[letter := letters.get(sound, "sil" if self.phones.places[sound] == NONWORD else "x")] += 1
            names[sound] = letter + str(taken[letter]) * (taken[letter] > 1)
        return dict(sorted(names.items()))

    @property
    def _refusal(self) -> str:
        if self.acoustics.contexts.width == WIDER:
            return "the model's phones depend on more than their two neighbours, so it takes no new words"
        return ""

    def _problem(self, word: str) -> str:
        if self._refusal or len(word) > _LONGEST_WORD:
            return self._refusal or f"it has over {_LONGEST_WORD} letters"
        if self._alphabet:
            return "the model's tokens cannot spell it"
        lacking = self.recovered.rules.lacking(word)
        return lacking and f"none of the model's words has the letter {lacking[0]!r}"

    @functools.cached_property
    def _token_sounds(self) -> dict[int, int]:
        transitions = self._setup.transitions
        return dict(
            zip(transitions.pdfs[1:].tolist(), self.phones.sounds[transitions.phones[1:]].tolist(), strict=True)
        )

    def _token_ways(self, spelling: Spelling) -> Ways:
        """The cuts of a word into the fewest tokens."""
        cuts: dict[int, list[Sounds]] = {0: [()]}
        for start, end, column in sorted(spelling.arcs):
            longer = [(*cut, self._token_sounds[column]) for cut in cuts.get(start, ())]
            cuts[end] = sorted([*cuts.get(end, ()), *longer], key=len)[: 2 * _MOST_WAYS]
        return [(cut, 0.0) for cut in cuts[spelling.length]]


def in_a_row(words: Sequence[Ways]) -> Ways:
    """The likeliest ways to say some words as one."""
    return [(sum(sounds, ()), cost) for sounds, cost in combinations(words)]


def combinations(words: Sequence[Ways]) -> list[tuple[tuple[Sounds, ...], float]]:
    """The likeliest choices of a way to say each of some words; none if there are no words."""
    found: list[tuple[tuple[Sounds, ...], float]] = [((), 0.0)] * bool(words)
    for ways in words:
        longer = [((*before, sounds), so_far + cost) for before, so_far in found for sounds, cost in ways]
        found = sorted(longer, key=lambda each: each[1])[: 2 * _MOST_WAYS]
    return found


def _phone_set(setup: DecodeSetup, aligner: WordAligner) -> PhoneSet:
    """A CTC graph's phones are its tokens, of which the blank may also stand within a word."""
    transitions = setup.transitions
    phones = PhoneSet.of(int(transitions.phones.max()), aligner.positions, aligner.silences)
    if not setup.ctc:
        return phones
    (columns := np.full(len(phones.sounds), -1))[transitions.phones[1:]] = transitions.pdfs[1:]
    _, firsts, which = np.unique(columns, return_index=True, return_inverse=True)
    (gap,) = np.flatnonzero((columns == setup.ctc.alphabet.blank) & (phones.places == INTERNAL))
    return PhoneSet(phones.places, firsts[which], int(gap))
