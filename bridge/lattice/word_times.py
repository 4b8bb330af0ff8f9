"""Where each word of a path begins and ends. A lattice's labels can lie seconds from their sounds."""

import copy
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.kaldi.text import read_lines, read_map, split_words
from bridge.kaldi.transition_model import TransitionModel

Span = tuple[int, int]

_POSITIONS = ("begin", "end", "singleton", "internal", "nonword")


class WordAligner:
    """Aligns by word_boundary.int, as lattice-align-words does, or else by align_lexicon.int."""

    def __init__(self, path: Path, transitions: TransitionModel) -> None:
        self._path, self._entered_phones = path, transitions.entered_phones
        self.positions = _read_positions(path) if path.name == "word_boundary.int" else {}
        self.lexicon: MutableMapping[int, list[list[int]]] = {} if self.positions else _read_lexicon(path)
        if not (self.positions or self.lexicon):
            raise InputError(f"{path}: it is empty: expected the list that the graph was made with")
        if self.positions and (lacking := set(np.unique(self._entered_phones).tolist()) - {0, *self.positions}):
            raise InputError(f"{path} has no phone {min(lacking)}: expected the list that the graph was made with")
        silences = [phone for phone, position in self.positions.items() if position == "nonword"]
        self.silences = silences or [phone for phones in self.lexicon.get(0, ()) for phone in phones]

    def require_words(self, words: Array) -> None:
        """Refuse a lexicon that lacks any of a graph's words, as one that is stale or half copied does."""
        if self.lexicon and (lacking := set(words.tolist()) - set(self.lexicon)):
            raise InputError(f"{self._path} has no word {min(lacking)}: expected the list that the graph was made with")

    def with_alias(self, alias: int, words: Iterable[int]) -> Self:
        """A copy of this aligner, for a graph that gives the id `alias` in place of any of `words`."""
        return self.with_words({alias: [spelling for word in words for spelling in self.lexicon.get(word, ())]})

    def with_words(self, pronunciations: Mapping[int, list[list[int]]]) -> Self:
        """A copy of this aligner, for a graph in which those words have those phones."""
        (aligner := copy.copy(self)).lexicon = ChainMap(dict(pronunciations), self.lexicon)
        return aligner

    def is_silence(self, alignment: Array) -> Array:
        """For each frame, whether it is in a phone that belongs to no word."""
        phones, bounds = self.phones(alignment)
        return np.repeat([True, *(phone in self.silences for phone in phones)], np.diff([0, *bounds]))

    def spans(self, words: Sequence[int], alignment: Array) -> list[Span]:
        """Each word's first frame, and the frame after its last.

        A path that reached no final state may end within a word, or before it. Such a word has an empty span.
        """
        phones, bounds = self.phones(alignment)
        found = self._by_position(phones) if self.positions else self._by_lexicon(words, phones)
        spans = [(bounds[first], bounds[end]) for first, end in found[: len(words)]]
        return spans + [(len(alignment), len(alignment))] * (len(words) - len(spans))

    def phones(self, alignment: Array) -> tuple[list[int], list[int]]:
        """The phones, and the frames at which they begin and the last ends.

        In the graphs that mkgraph.sh makes, a state's self-loops follow the transition out of it. So a phone's first
        frame has a transition out of its first state.
        """
        if not 0 <= alignment.min(initial=0) <= alignment.max(initial=0) < len(self._entered_phones):
            raise InputError("a path has a transition-id that the model lacks: expected the model that made it")
        entered = self._entered_phones[alignment]
        return entered[entered > 0].tolist(), [*np.flatnonzero(entered).tolist(), len(alignment)]

    def _by_position(self, phones: list[int]) -> list[Span]:
        spans: list[Span] = []
        for index, phone in enumerate(phones):
            if (position := self.positions[phone]) in ("begin", "singleton"):
                spans.append((index, index + 1))
            elif position != "nonword" and spans:
                spans[-1] = spans[-1][0], index + 1
        return spans

    def _by_lexicon(self, words: Sequence[int], phones: list[int]) -> list[Span]:
        """A reading that accounts for every phone if there is one; else the one that gets furthest."""
        readings: dict[Span, list[Span]] = {(0, 0): []}  # by the phones and the words that they have used
        waiting = [(0, 0)]
        while waiting:
            at, count = place = waiting.pop()
            for word in (0, *words[count : count + 1]):
                for spelling in self.lexicon.get(word, ()):
                    end = at + len(spelling)
                    if phones[at:end] == spelling and (after := (end, count + bool(word))) not in readings:
                        readings[after] = [*readings[place], (at, end)] if word else readings[place]
                        waiting.append(after)
        at, _ = furthest = max(readings)
        return [*readings[furthest], (at, len(phones))]


def _read_positions(path: Path) -> dict[int, str]:
    table = read_map(path)
    for phone, position in table.items():
        if not phone.isdecimal() or position not in _POSITIONS:
            raise InputError(
                f"{path}: expected a phone's id and one of {', '.join(_POSITIONS)}; found {phone} {position}"
            )
    return {int(phone): position for phone, position in table.items()}


def _read_lexicon(path: Path) -> dict[int, list[list[int]]]:
    """The pronunciations of each word. Word 0 has those of optional silence."""
    lexicon: dict[int, list[list[int]]] = {}
    for number, line in read_lines(path):
        if len(fields := split_words(line)) < 2 or not all(map(str.isdecimal, fields)):
            raise InputError(f"{path}: line {number}: expected the ids of a word, that word again, and its phones")
        lexicon.setdefault(int(fields[0]), []).append(list(map(int, fields[2:])))
    return lexicon
