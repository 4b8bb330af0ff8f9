"""One search's cache of composed states."""

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import kernel
from bridge.errors import InputError
from bridge.graph.layout import MAX_RECORDS, RECORD_BYTES, UNRESOLVED, Graph
from bridge.graph.lookahead import LookaheadGraph
from bridge.kaldi.transition_model import TransitionModel
from bridge.search.compose import BETWEEN, KEY, LOOKAHEAD, NEW_ARC, USED, Composer, resolve

_RECORDS, _LOW_MEMORY_RECORDS = 1 << 21, 1 << 18
_RECORDS_A_SLOT, _RECORDS_A_LOOKAHEAD = 2, 16


class ComposedGraph:
    """The states that a search has reached, kept for its later utterances until the room is used up.

    A state's arcs and their order depend on its key alone, so no result depends on what is kept. The room grows only
    while an utterance itself needs more, as a very long one's lattice does.
    """

    composer: Composer
    _graph: Graph

    def __init__(self, transitions: TransitionModel, *, is_roomy: bool) -> None:
        self._pdfs, self._usual_records = transitions.pdfs, _RECORDS if is_roomy else _LOW_MEMORY_RECORDS
        self._lookahead: LookaheadGraph | None = None
        self._records = 0
        self._full_at_frame = -1

    def start(self, lookahead: LookaheadGraph) -> Graph:
        """The graph for a new utterance."""
        if lookahead is not self._lookahead or self._records != self._usual_records:
            self._lookahead = lookahead
            self._allocate(self._usual_records)
            self._clear()
        self._full_at_frame = -1
        return self._graph

    def make_room(self, frame: int, states: Array, arcs: Array) -> Graph:
        """Forget all but the `states` that `frame` starts from and the `arcs` taken so far. Both are renumbered."""
        is_taken = np.zeros(self._records, bool)
        is_taken[0] = is_taken[arcs] = True
        arcs[:] = is_taken.cumsum(dtype=np.uint32)[arcs] - 1
        taken = np.flatnonzero(is_taken)[1:]
        old_arcs, old_labels = self._graph.arcs[taken], self._graph.labels[taken]
        keys = self.composer.keys[states >> 1]
        first, end = 1 + len(taken), 1 + len(taken) + len(keys)
        records = self._records * (2 if frame == self._full_at_frame else 1)
        self._full_at_frame = frame
        while True:
            if 2 * end <= records:
                if records != self._records:
                    self._allocate(records)
                self._clear(end)
                self._graph.arcs[1:first], self._graph.labels[1:first] = old_arcs, old_labels
                self.composer.keys[first:end] = keys
                has_fitted = resolve_all(self._graph, self.composer, first, end)
                if has_fitted and 2 * self.composer.used["records"][0] <= records:
                    states[:] = self._graph.arcs["next"][first:end]
                    return self._graph
            records *= 2

    def _allocate(self, records: int) -> None:
        """Room that is never used takes no memory."""
        assert self._lookahead
        if records > MAX_RECORDS:
            raise InputError(f"the search needs over {MAX_RECORDS} states and arcs: expected narrower beams")
        self._records, self._graph = records, Graph.view(np.zeros(records * RECORD_BYTES, np.uint8).data)
        self.composer = Composer(
            *self._lookahead,
            self._pdfs,
            np.empty(records, KEY),
            np.empty(records // _RECORDS_A_SLOT, np.uint32),
            np.zeros(records // _RECORDS_A_LOOKAHEAD, LOOKAHEAD),
            np.empty(records, NEW_ARC),
            np.empty(records, np.int32),
            np.empty(1, USED),
        )

    def _clear(self, reserved: int = 1) -> None:
        """Leave only the arc to the start state."""
        composer = self.composer
        composer.slots.fill(UNRESOLVED)
        composer.keys[0], composer.used[0] = (composer.lexicon.start, composer.grammar.start, BETWEEN), (reserved, 0)
        self._graph.arcs["next"][0] = UNRESOLVED


@kernel
def resolve_all(graph: Graph, composer: Composer, first: int, end: int) -> bool:
    """Resolve a range of arcs. Returns whether there was room."""
    while first < end and resolve(graph, composer, first) != UNRESOLVED:
        first += 1
    return first == end
