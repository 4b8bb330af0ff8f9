"""Trace the best path through a trellis. A live stream does so at each step, so only what has changed is traced."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel, signed, unsigned
from bridge.errors import InputError
from bridge.graph.layout import Graph
from bridge.search.backward import arrival_cost
from bridge.search.trellis import ORIGIN, Trellis

# The state in which a path enters a frame, and the path's totals up to there.
_ENTRY = np.dtype([("state", "u4"), ("words", "u4"), ("weight", "f8"), ("cost", "f8")], align=True)


@dataclass(frozen=True)
class BestPath:
    """The best path through the frames so far."""

    words: Array
    alignment: Array
    """A transition-id for each frame."""
    graph_cost: float
    acoustic_cost: float
    """With the acoustic scale."""


class _Path(NamedTuple):
    entries: Array
    """One for each frame. The one after the last frame has the whole path's totals."""
    alignment: Array
    words: Array


class PathTracer:
    """Remembers an utterance's last best path, and traces the next one back only to where the two join."""

    def __init__(self) -> None:
        self._path = _Path(np.zeros(2, _ENTRY), np.empty(0, np.int32), np.empty(0, np.int32))
        self._known_frames = self._word_count = 0

    def trace(self, graph: Graph, trellis: Trellis, frames: int, token: int, final_weight: float) -> BestPath:
        """The best path to a token of the last frame, which has that final weight."""
        size = 2 * frames + 16
        while True:
            needed = frames + 2, frames, self._word_count + size
            self._path = path = _Path(*map(_with_room, self._path, needed))
            if (
                words := _trace(graph, trellis, frames, token, np.empty(size, np.uint32), path, self._known_frames)
            ) >= 0:
                break
            if size > trellis.frames[frames + 1]["first_link"]:
                raise InputError("the graph has a cycle of epsilon arcs, which a lattice cannot hold")
            size *= 2
        self._known_frames, self._word_count = frames, words
        _, _, weight, cost = path.entries[frames + 1].item()
        return BestPath(path.words[:words].copy(), path.alignment[:frames].copy(), weight + final_weight, cost - weight)


def _with_room(array: Array, size: int) -> Array:
    return array if len(array) >= size else np.concatenate([array, np.empty(2 * size - len(array), array.dtype)])


@kernel
def _trace(graph: Graph, trellis: Trellis, last: int, token: int, links: Array, path: _Path, known_frames: int) -> int:
    """Bring `path` up to date. Returns its number of words, or -1 if `links` is too short for the part that is new."""
    length, frame = _trace_back(trellis, last, token, links, path.entries[: known_frames + 1])
    if length < 0:
        return -1
    start = path.entries[frame]
    words, weight, cost = signed(start.words), start.weight, start.cost
    for index in range(length - 1, -1, -1):
        link = trellis.links[links[index]]
        labels = graph.labels[link.arc]
        weight, cost = weight + graph.arcs[link.arc].weight, cost + link.cost
        if labels.word:
            path.words[words] = labels.word
            words += 1
        if labels.transition_id:
            path.alignment[frame] = labels.transition_id
            frame += 1
            entry = path.entries[frame]
            entry.state, entry.words, entry.weight, entry.cost = trellis.states[link.target], words, weight, cost
    for frame in range(last + 1):
        cost += trellis.frames[frame].offset
    end = path.entries[last + 1]
    end.weight, end.cost = weight, cost
    return words


@inline
def _trace_back(trellis: Trellis, frame: int, token: int, links: Array, known: Array) -> tuple[int, int]:
    """Fill `links` with the best ones from a frame's `token` back to the start, or to one of the `known` entries.

    Returns how many links there are, or -1 for too many, and the frame at which they end.
    """
    for length in range(len(links)):
        # Of equal links the earliest is taken, since a later one may close a cycle of epsilons.
        for index in range(trellis.frames[frame].first_link, trellis.frames[frame + 1].first_link):
            link = trellis.links[unsigned(index)]
            if link.target == token and arrival_cost(trellis, link) <= trellis.costs[token]:
                links[length], token = index, signed(link.source)
                break
        if token == ORIGIN:
            return length, 0
        if token < trellis.frames[frame].first_token:
            if frame < len(known) and known[frame].state == trellis.states[trellis.links[links[length]].target]:
                return length, frame
            frame -= 1
    return -1, 0
