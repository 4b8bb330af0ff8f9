"""The best of the language weights and insertion penalties that Kaldi's scoring script tries."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import split_words
from bridge.lattice.lattice import Lattice
from bridge.lattice.word_errors import BestWords, best_words
from bridge.system.setup import RecipeBeams

# For lattices whose own language weight is 10, as those of Kaldi's recipes are. For others the range is scaled.
_WEIGHTS, _USUAL_WEIGHT = range(7, 18), 10
_PENALTIES = (0.0, 0.5, 1.0)


class Weights(NamedTuple):
    """The acoustic costs are divided by `language`, and each word costs `penalty` more."""

    language: float
    penalty: float


class Sweep:
    """Counts the errors of each setting, on lattices that are being read for another purpose anyway."""

    def __init__(self, references: Mapping[str, str], symbols: Symbols, beams: RecipeBeams) -> None:
        self._references, self._symbols, unit = references, symbols, 1 / (beams.stored_scale * _USUAL_WEIGHT)
        self._settings = np.array([(w * unit, penalty) for penalty, w in itertools.product(_PENALTIES, _WEIGHTS)])
        self._errors = np.zeros(len(self._settings), np.int64)
        self._found: dict[str, BestWords] = {}

    def watch(self, lattices: Iterable[tuple[str, Lattice]]) -> Iterator[tuple[str, Lattice]]:
        """Pass `lattices` on, and count the errors of those that have a reference."""
        id_of = functools.cache(lambda word: self._symbols.find(word) or -1)
        for key, lattice in lattices:
            if key in self._references:
                reference = np.array(list(map(id_of, split_words(self._references[key]))), np.int64)
                self._found[key] = best_words(lattice, self._settings, reference, self._errors)
            yield key, lattice

    def best(self) -> tuple[Weights, dict[str, str]]:
        """The first setting with the fewest errors, and its transcripts."""
        best = self._errors.argmin()
        paths = {key: words[slice(*spans[best])].tolist() for key, (words, spans) in self._found.items()}
        transcripts = {key: " ".join(map(self._symbols.word, path)) for key, path in paths.items()}
        return Weights(*self._settings[best].tolist()), transcripts
