"""What the two ways of searching a stream share: by whole segments, and step by step."""

from collections.abc import Callable, Iterator
from typing import Protocol

from bridge.arrays import Array
from bridge.lattice.paths import CheapestPaths, path_words, total_costs
from bridge.recognition.result import LatticeResult, Result, Timeline
from bridge.search.beam_search import BeamSearch
from bridge.search.pool import SearchPool
from bridge.system.decoders import GraphDecoder
from bridge.system.graphs import WordGraph
from bridge.transcripts.transcript import Word

Pending = Callable[[], Result]
"""Gives an utterance's result. It may have to wait for a search on another thread, and raises what that did."""


class Listener(Protocol):
    """Takes one channel of float32 samples at the model's rate, and yields a `Pending` for each utterance that ends.

    In between it yields None whenever `partial` may have changed.
    """

    def push(self, samples: Array, seconds: float) -> Iterator[Pending | None]:
        """Take more samples, with which the stream has lasted `seconds`."""

    def end(self, samples: Array, seconds: float) -> Iterator[Pending | None]:
        """Take the last samples of an utterance."""

    def flush(self) -> Iterator[Pending]:
        """Give the results that were waiting for more of the speaker."""

    def partial(self) -> tuple[Word, ...]:
        """The words so far of the utterance in progress."""

    def close(self) -> None:
        """Give up what it has borrowed of the system."""


def lattice_result(
    decoder: GraphDecoder, pool: SearchPool, search: BeamSearch, graph: WordGraph, timeline: Timeline
) -> LatticeResult:
    """End the utterance of a search that has tokens. Lattices of the system's own grammar are rescored."""
    path, lattice, _ = pool.finish(search)
    ids = path.words.tolist()
    if decoder.rescorer and graph.has_own_grammar:
        lattice = decoder.rescorer.rescore(lattice, decoder.graphs.symbols.end)
        ids = path_words(lattice, CheapestPaths(lattice, total_costs(lattice)).best)
    return LatticeResult(lattice, pool.options.acoustic_scale, graph.words, timeline, ids)
