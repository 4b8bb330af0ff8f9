"""Each utterance's words at the language weights and insertion penalties that scoring tries."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bridge.errors import InputError, error_context
from bridge.kaldi.symbols import Symbols
from bridge.lattice.best_words import best_words, weighted
from bridge.lattice.consensus import consensus_words
from bridge.lattice.lattice import Lattice, prune_lattice

log = logging.getLogger(__name__)

# Kaldi's, for lattices whose own language weight is 10.
WEIGHTS, PENALTIES, USUAL_WEIGHT = range(7, 18), ("0.0", "0.5", "1.0"), 10


class Setting(NamedTuple):
    """The acoustic costs are divided by `weight`, and each word costs `penalty` more."""

    weight: float
    penalty: str
    """As it was typed, since it names files."""

    def apply(self, lattice: Lattice, beam: float) -> Lattice:
        """A copy of a lattice with these costs, and only the paths within `beam` of its best."""
        return prune_lattice(weighted(lattice, 1 / self.weight, float(self.penalty)), beam)


def settings_of(weights: Iterable[float], penalties: Iterable[str]) -> list[Setting]:
    """Every pair, in the order in which Kaldi prefers them when they are equally good."""
    return [Setting(weight, penalty) for penalty, weight in itertools.product(penalties, weights)]


class Sweep:
    """Finds the words of every setting in one look at each lattice."""

    def __init__(self, settings: Sequence[Setting], symbols: Symbols, mbr_beam: float | None = None) -> None:
        """With `mbr_beam`, the words are those with the fewest expected errors among the paths within it."""
        self.settings, self._symbols, self._mbr_beam = settings, symbols, mbr_beam
        self._costs = np.array([(1 / weight, float(penalty)) for weight, penalty in settings], np.float32)
        self._texts: dict[str, list[str]] = {}

    def texts(self, key: str, lattice: Lattice) -> list[str]:
        """A lattice's words at each setting; nothing if it has no path. Any number of threads may ask."""
        if not (found := best_words(lattice, self._costs)):
            log.warning("Not scoring utterance %s, whose lattice has no path", key)
        elif (beam := self._mbr_beam) is not None:
            found = [consensus_words(setting.apply(lattice, beam)) for setting in self.settings]
        with error_context(f"key {key}"):
            spelled = {ids: " ".join(map(self._symbols.word, ids)) for ids in set(found)}
        return [spelled[ids] for ids in found]

    def add(self, key: str, texts: list[str]) -> None:
        """Keep an utterance's `texts`."""
        if key in self._texts:
            raise InputError(f"key {key} has a second lattice: expected those of one decode")
        if texts:
            self._texts[key] = texts

    def watch(self, lattices: Iterable[tuple[str, Lattice]]) -> Iterator[tuple[str, Lattice]]:
        """Add lattices that are being read for another purpose, and pass them on."""
        for key, lattice in lattices:
            self.add(key, self.texts(key, lattice))
            yield key, lattice

    def transcripts(self, setting: Setting) -> dict[str, str]:
        """Each utterance's words at one of the settings."""
        index = self.settings.index(setting)
        return {key: texts[index] for key, texts in self._texts.items()}
