"""The best paths at each language weight and insertion penalty that Kaldi's scoring script tries."""

import gzip
import itertools
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

from bridge.asr.setup import RecipeBeams
from bridge.errors import error_context
from bridge.search.lattice_reader import LatticeReader
from bridge.search.paths import CheapestPaths, path_words

# For lattices whose own language weight is 10, as those of Kaldi's recipes are. For others the range is scaled.
_WEIGHTS, _USUAL_WEIGHT = range(7, 18), 10
_PENALTIES = (0.0, 0.5, 1.0)


class Weights(NamedTuple):
    """The acoustic costs are divided by `language`, and each word costs `penalty` more."""

    language: float
    penalty: float


def sweep(lattices: Iterable[Path], keys: Container[str], beams: RecipeBeams) -> dict[Weights, dict[str, list[int]]]:
    """The words of each of `keys` at each setting. Each lattice is read once for them all."""
    unit = 1 / (beams.stored_scale * _USUAL_WEIGHT)
    settings = (Weights(weight * unit, penalty) for penalty, weight in itertools.product(_PENALTIES, _WEIGHTS))
    paths: dict[Weights, dict[str, list[int]]] = {weights: {} for weights in settings}
    for path in lattices:
        with error_context(str(path)), gzip.open(path) as stream:
            reader = LatticeReader(stream)
            while (key := reader.text_until(b" ")) is not None:
                lattice = reader.lattice()
                graph, acoustic = (lattice.arcs[cost].astype(float) for cost in ("graph", "acoustic"))
                is_word = lattice.arcs["label"] > 0
                for weights in paths if key in keys else ():
                    costs = graph + acoustic / weights.language + weights.penalty * is_word
                    paths[weights][key] = path_words(lattice, CheapestPaths(lattice, costs).best)
    return paths
