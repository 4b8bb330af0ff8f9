"""The best of the language weights and insertion penalties that Kaldi's scoring script tries."""

import functools
import gzip
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.asr.setup import RecipeBeams
from bridge.errors import error_context
from bridge.kaldi.symbols import Symbols
from bridge.kaldi.text import split_words
from bridge.search.lattice_reader import LatticeReader
from bridge.search.scoring import BestWords, best_words

# For lattices whose own language weight is 10, as those of Kaldi's recipes are. For others the range is scaled.
_WEIGHTS, _USUAL_WEIGHT = range(7, 18), 10
_PENALTIES = (0.0, 0.5, 1.0)


class Weights(NamedTuple):
    """The acoustic costs are divided by `language`, and each word costs `penalty` more."""

    language: float
    penalty: float


def sweep(
    lattices: Iterable[Path], references: Mapping[str, str], symbols: Symbols, beams: RecipeBeams
) -> tuple[Weights, dict[str, str]]:
    """The first setting with the fewest errors, and its transcripts. Each lattice is read once for all settings."""
    unit = 1 / (beams.stored_scale * _USUAL_WEIGHT)
    settings = np.array([(weight * unit, penalty) for penalty, weight in itertools.product(_PENALTIES, _WEIGHTS)])
    errors, id_of = np.zeros(len(settings), np.int64), functools.cache(lambda word: symbols.find(word) or -1)
    found: dict[str, BestWords] = {}
    for path in lattices:
        with error_context(str(path)), gzip.open(path) as stream:
            reader = LatticeReader(stream)
            while (key := reader.text_until(b" ")) is not None:
                lattice = reader.lattice()
                if key in references:
                    reference = np.array(list(map(id_of, split_words(references[key]))), np.int64)
                    found[key] = best_words(lattice, settings, reference, errors)
    best = errors.argmin()
    transcripts = {
        key: " ".join(map(symbols.word, words[slice(*spans[best])].tolist())) for key, (words, spans) in found.items()
    }
    return Weights(*settings[best].tolist()), transcripts
