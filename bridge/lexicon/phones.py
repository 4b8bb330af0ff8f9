"""A model's phones. Most models have four for each sound: one for each place that it can have in a word."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bridge.arrays import Array

Sounds = tuple[int, ...]
"""A pronunciation. A sound is named by the id of its first phone."""

NONWORD, BEGIN, INTERNAL, END, SINGLETON = range(5)
_PLACES = {"nonword": NONWORD, "begin": BEGIN, "internal": INTERNAL, "end": END, "singleton": SINGLETON}


@dataclass(frozen=True, eq=False)
class PhoneSet:
    """Each array has an item for each phone. Phone 0 stands for none, at the ends of an utterance."""

    places: Array
    sounds: Array
    gap: int = 0
    """The phone that may follow any other within a word, which is a CTC model's blank; else 0."""

    @classmethod
    def of(cls, count: int, positions: Mapping[int, str], silences: Sequence[int]) -> Self:
        """The phones of word_boundary.int, in which those of a sound are neighbours. Without it, each is a sound."""
        places, sounds = (
            np.full(max(count, *positions, 0) + 1, NONWORD if positions else INTERNAL),
            np.arange(count + 1),
        )
        places[[0, *(phone for phone in silences if phone <= count)]] = NONWORD
        first, taken = 0, set(_PLACES)
        for phone, position in sorted(item for item in positions.items() if 0 < item[0] <= count):
            if position in taken or position == "nonword":
                first, taken = phone, set()
            places[phone], sounds[phone] = _PLACES[position], first
            taken.add(position)
        return cls(places[: count + 1], sounds)

    @property
    def marks_words(self) -> bool:
        """Whether a path's phones show where its words begin."""
        return bool(self.begins.any())

    @cached_property
    def begins(self) -> Array:
        """Whether each phone begins a word."""
        return np.isin(self.places, (BEGIN, SINGLETON))

    @cached_property
    def ends(self) -> Array:
        """Whether each phone ends a word."""
        return np.isin(self.places, (END, SINGLETON))

    def in_word(self, sounds: Sounds) -> list[int]:
        """The phones of a word with those sounds."""
        first, middle, last, only = self._by_place
        if len(sounds) == 1:
            return [only[sounds[0]]]
        return [first[sounds[0]], *map(middle.__getitem__, sounds[1:-1]), last[sounds[-1]]]

    @cached_property
    def _by_place(self) -> list[list[int]]:
        table = np.tile(np.arange(len(self.sounds)), (len(_PLACES), 1))
        table[self.places, self.sounds] = np.arange(len(self.sounds))
        return list(table[BEGIN:].tolist())
