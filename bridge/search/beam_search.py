"""The search of one utterance at a time."""

import numpy as np
from numpy import float32

from bridge.allocator import release_free_memory
from bridge.arrays import Array
from bridge.errors import InputError
from bridge.graph.layout import LOWEST_COST, UNREACHABLE, Graph
from bridge.graph.lookahead import LookaheadGraph
from bridge.kaldi.transition_model import TransitionModel
from bridge.lattice.lattice import Lattice
from bridge.search.backward import Survivors, prune
from bridge.search.best_path import BestPath, PathTracer
from bridge.search.composed_graph import ComposedGraph
from bridge.search.foresight import PhoneLoop, narrowed
from bridge.search.forward import Beams, Scores, Stop, Workspace, advance
from bridge.search.options import SearchOptions
from bridge.search.state_lattice import state_lattice
from bridge.search.trellis import Trellis

# A pruning must keep all that leads to the newest frame, so it pays only after many frames. New links get room for
# that many, unless they are so numerous that memory matters more.
_LEAST_ROOM, _PREFERRED_MOST_ROOM = 1 << 18, 1 << 20
_PREFERRED_INTERVAL, _LEAST_INTERVAL = 32, 8
# A trellis of this size serves the next utterance too. A larger one makes way for the lattice.
_KEPT_LINKS, _KEPT_FRAMES = 2 * _PREFERRED_MOST_ROOM, 10_000


class BeamSearch:
    """A lattice-generating beam search.

    Call `start`, then `advance` with each piece of an utterance's scores, then `finish` and `take_lattice`.

    The result does not depend on how the scores are cut, nor on earlier utterances, whose memory is reused. Any number
    of searches may share a graph, on any threads.
    """

    _trellis: Trellis
    _survivors: Survivors
    _work: Workspace

    def __init__(
        self,
        transitions: TransitionModel,
        options: SearchOptions,
        *,
        low_memory: bool = False,
        keeps_states: bool = False,
    ) -> None:
        """With `low_memory`, prune more often and, unless it `keeps_states`, cache fewer composed states."""
        options.validate()
        self._most_room = _LEAST_ROOM if low_memory else _PREFERRED_MOST_ROOM
        self._transitions, self._pdf_count = transitions, transitions.pdf_count
        self._options = options
        self._scale, self._lattice_beam = _capped(options.acoustic_scale), _capped(options.lattice_beam)
        self._composed, self._is_composing = ComposedGraph(transitions, is_roomy=keeps_states or not low_memory), False
        self._allocate()

    def start(self, graph: Graph | LookaheadGraph, foresight: PhoneLoop | None = None) -> None:
        """Begin an utterance. `graph` must have been prepared with this search's transition model.

        With `foresight`, prune by what each piece of scores has still to come. The result then depends on the cuts.
        """
        self._foresight, options = foresight, narrowed(self._options) if foresight else self._options
        self._beams = Beams(_capped(options.beam), _capped(options.beam_delta), options.max_active, options.min_active)
        self._is_composing = isinstance(graph, LookaheadGraph)
        self._graph = self._composed.start(graph) if isinstance(graph, LookaheadGraph) else graph
        self._frames_made = self._links_kept = self._links_after_full_pruning = 0
        self._pruned_at = (0, 0)
        self._tracer = PathTracer()
        self._work.slots.fill(0)
        self.advance(np.empty((0, self._pdf_count), float32))

    @property
    def frames(self) -> int:
        """The frames of scores that have been searched."""
        return self._frames_made - 1

    def advance(self, log_likelihoods: Array) -> None:
        """Search some more frames, given as [frames, pdfs] without the acoustic scale."""
        scores, first, guided = self._checked(log_likelihoods), max(self._frames_made, 1), None
        if self._foresight:
            guided = self._foresight.guide(scores.log_likelihoods, scores.scale)
            scores = scores._replace(highest=guided.max(axis=1))
        if (needed := first + len(log_likelihoods) + 1) > len(self._trellis.frames):
            self._trellis = self._trellis._replace(frames=np.resize(self._trellis.frames, 2 * needed))
        while True:
            done = max(self._frames_made - first, 0)
            rest = Scores(scores.log_likelihoods[done:], scores.scale, scores.highest[done:])
            trellis = self._trellis._replace(links=self._trellis.links[: self._links_kept + self._room])
            graph, composer = self._graph, self._composed.composer if self._is_composing else None
            self._frames_made, stop = advance(
                graph,
                composer,
                trellis,
                self._work,
                self._beams,
                rest,
                None if guided is None else guided[done:],
                self._frames_made,
            )
            if stop == Stop.DONE:
                return
            if stop == Stop.NEGATIVE_CYCLE:
                raise InputError("the graph has a cycle of epsilon arcs with a negative weight, so no path is best")
            if stop == Stop.WORKSPACE_FULL:
                futures, self._work = self._work.futures, Workspace.allocate(2 * len(self._work.expanded_at))
                self._work.futures[:, : futures.shape[1]] = futures
                continue
            if stop == Stop.TRELLIS_FULL:
                self._make_room()
            else:
                states = self._trellis.states[self._last_tokens() if self._frames_made else slice(0)]
                arcs = self._trellis.links["arc"][: self._link_count()]
                self._graph = self._composed.make_room(self._frames_made, states, arcs)
                self._tracer = PathTracer()  # the states have other numbers now
            self._work.slots.fill(0)

    @property
    def has_tokens(self) -> bool:
        """Whether any path is alive; False once every one has met a dead end."""
        return bool(len(self._last_costs()))

    @property
    def reached_final(self) -> bool:
        """Whether a path is in a final state."""
        return bool(np.isfinite(self._last_frame()[1]).any())

    def relative_cost(self) -> float:
        """How much more the best path to a final state costs than the best of all; inf if there is none."""
        costs, finals = self._last_frame()
        return float((costs + finals).min() - costs.min())

    def best_path(self, *, use_finals: bool = True) -> BestPath:
        """The best path so far, at any frame or after `finish`, if there are tokens.

        With `use_finals`, it ends in a final state if any path does.
        """
        costs, finals = self._end_costs() if use_finals else (self._last_costs(), None)
        best = int(costs.argmin())
        token, final = int(self._last_tokens().start) + best, 0.0 if finals is None else float(finals[best])
        return self._tracer.trace(self._graph, self._trellis, self.frames, token, final)

    def finish(self) -> None:
        """End the utterance, which must have tokens: prune it whole, knowing which paths are final."""
        costs = self._end_costs()[0]
        self._prune(costs - costs.min(), 0)

    def take_lattice(self) -> Lattice:
        """After `finish`, the lattice of states, with the acoustic scale. Only `start` may follow."""
        finals = self._end_costs()[1]
        lattice = state_lattice(self._graph, self._trellis, self.frames, finals, len(self._transitions.pdfs))
        if len(self._trellis.links) > _KEPT_LINKS or self.frames > _KEPT_FRAMES:
            self._allocate()
            release_free_memory()
        return lattice

    def _allocate(self) -> None:
        self._room = _LEAST_ROOM
        self._trellis = Trellis.allocate(2 * self._most_room, frames=1024)
        self._survivors = Survivors.allocate(2 * self._most_room)
        self._work = Workspace.allocate(1024)

    def _checked(self, log_likelihoods: Array) -> Scores:
        if (columns := log_likelihoods.shape[1]) != self._pdf_count:
            raise InputError(f"it has {columns} columns of scores, but the transition model has {self._pdf_count} pdfs")
        matrix = np.ascontiguousarray(log_likelihoods, float32)
        with np.errstate(all="ignore"):
            highest = self._scale * (matrix.max(axis=1) if self._scale > 0 else matrix.min(axis=1))
        if not (highest < -LOWEST_COST).all():
            raise InputError("NaN or inf found in its scores")
        return Scores(matrix, self._scale, highest)

    def _last_tokens(self) -> slice:
        return slice(*self._trellis.frames["first_token"][self.frames : self.frames + 2])

    def _last_costs(self) -> Array:
        return self._trellis.costs[self._last_tokens()]

    def _last_frame(self) -> tuple[Array, Array]:
        """The costs and final weights of the last frame's tokens."""
        return self._last_costs(), self._graph.states["final"][self._trellis.states[self._last_tokens()] >> 1]

    def _end_costs(self) -> tuple[Array, Array]:
        """The last frame's costs with final weights, and those weights. If no state is final, all count as final."""
        costs, finals = self._last_frame()
        finals = finals if np.isfinite(finals).any() else np.zeros_like(finals)
        return costs + finals, finals

    def _link_count(self) -> int:
        return int(self._trellis.frames[self._frames_made]["first_link"])

    def _prune(self, end_costs: Array, first_frame: int) -> None:
        prune(self._trellis, self._survivors, end_costs, self._lattice_beam, first_frame, self.frames)

    def _make_room(self) -> None:
        """Prune in mid-utterance, so that memory follows the size of the lattice.

        A frame is pruned at two successive calls, since most of what it keeps at the first dies soon after. The
        whole utterance is pruned each time that it has doubled, which keeps the total time in proportion.
        """
        older, newer = self._pruned_at
        interval = _PREFERRED_INTERVAL if self._room < self._most_room else _LEAST_INTERVAL
        if self._frames_made - newer < interval:
            self._room += self._room // 4
        else:
            is_full = self._links_kept > 2 * self._links_after_full_pruning + self._room
            self._prune(np.zeros_like(self._last_costs()), 0 if is_full else older)
            self._pruned_at, self._links_kept = (newer, self._frames_made), self._link_count()
            if is_full:
                self._links_after_full_pruning = self._links_kept
        if (needed := self._links_kept + self._room) > len(self._trellis.links):
            self._trellis = self._trellis.resized(needed * 3 // 2, self._frames_made)
            self._survivors = Survivors.allocate(len(self._trellis.links))


def _capped(value: float) -> float32:
    return float32(max(min(value, float(UNREACHABLE)), -float(UNREACHABLE)))
