"""Where every search is made and ended, for Kaldi's program names and for streams alike."""

import weakref
from collections import deque
from typing import NamedTuple

from bridge.graph.layout import Graph
from bridge.graph.lookahead import LookaheadGraph
from bridge.kaldi.transition_model import TransitionModel
from bridge.lattice.determinize import determinize
from bridge.lattice.lattice import Lattice
from bridge.search.beam_search import BeamSearch
from bridge.search.best_path import BestPath
from bridge.search.foresight import PhoneLoop
from bridge.search.options import SearchOptions

_MOST_SPARE = 8
# A large cache of composed states can halve the time, so even with `low_memory` this many searches have one.
_MOST_ROOMY = 2


class SearchOutput(NamedTuple):
    """What the search of an utterance found."""

    path: BestPath
    lattice: Lattice
    """With the acoustic scale."""
    beam: float
    """The lattice's, which is narrower than the options' if --max-mem was reached."""


class SearchPool:
    """Lends searches that have one set of options. Any number of threads may use it.

    A search's memory serves the next one, since fresh pages cost a twentieth of a short stream's time.
    """

    def __init__(self, transitions: TransitionModel, options: SearchOptions, *, low_memory: bool = False) -> None:
        """`low_memory` is for live streams, of which a server may hold many."""
        options.validate()
        self._transitions, self.options, self._low_memory = transitions, options, low_memory
        self._spare: deque[BeamSearch] = deque()
        self._roomy: weakref.WeakSet[BeamSearch] = weakref.WeakSet()

    def start(self, graph: Graph | LookaheadGraph, foresight: PhoneLoop | None = None) -> BeamSearch:
        """A search at the start of an utterance. It is the caller's until `release`."""
        try:
            search = self._spare.pop()
        except IndexError:
            is_roomy = len(self._roomy) < _MOST_ROOMY
            search = BeamSearch(self._transitions, self.options, low_memory=self._low_memory, keeps_states=is_roomy)
            self._roomy.update([search] * is_roomy)
        search.start(graph, foresight)
        return search

    def finish(self, search: BeamSearch) -> SearchOutput:
        """End the utterance of a search that has tokens."""
        search.finish()
        path, options = search.best_path(), self.options
        if not options.determinize_lattice:
            return SearchOutput(path, search.take_lattice(), options.lattice_beam)
        return SearchOutput(path, *determinize(search.take_lattice(), self._transitions, options))

    def release(self, search: BeamSearch) -> None:
        """Take back what `start` gave."""
        if search in self._roomy:
            self._spare.append(search)  # to be lent first
        elif len(self._spare) < _MOST_SPARE:
            self._spare.appendleft(search)
