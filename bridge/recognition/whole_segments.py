"""Search a stream a whole segment at a time, with several segments side by side on the system's threads."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from bridge.arrays import Array
from bridge.ctc.greedy import Greedy
from bridge.errors import NoPathError
from bridge.lm.phrases import BETWEEN_PHRASES_COST
from bridge.recognition.adaptation import ScoredSegment, SegmentAdaptation
from bridge.recognition.listening import Pending, lattice_result
from bridge.recognition.result import LatticeResult, Result, Stretch, Timeline
from bridge.recognition.segmenters import Segment, Segmenter
from bridge.search.beam_search import BeamSearch
from bridge.search.foresight import PhoneLoop
from bridge.system.decoders import GraphDecoder
from bridge.system.graphs import WordGraph
from bridge.system.system import System
from bridge.transcripts.transcript import Word

_FORESEEN_FRAMES = 256


class SegmentListener:
    """The `Listener` for a segmenter that cuts by the audio alone, before any search."""

    def __init__(
        self,
        system: System,
        graph: WordGraph | None,
        segmenter: Segmenter,
        adaptation: SegmentAdaptation,
        *,
        wants_words: bool,
        foresight: PhoneLoop | None,
    ) -> None:
        self._wants_words, self._foresight = wants_words, foresight
        self._system, self._graph, self._segmenter, self._adaptation = system, graph, segmenter, adaptation
        self._open: _Utterance | None = None
        """One whose last segment ended within a phrase."""

    def push(self, samples: Array, seconds: float) -> Iterator[Pending]:
        yield from self._search(self._scored(self._segmenter.push(samples)))

    def end(self, samples: Array, seconds: float) -> Iterator[Pending]:
        yield from self._search(self._scored([*self._segmenter.push(samples), *self._segmenter.finish()]))

    def flush(self) -> Iterator[Pending]:
        yield from self._search(self._adaptation.flush())
        if utterance := self._open:
            self._open = None
            yield self._system.searchers.submit(utterance.result).result

    def partial(self) -> tuple[Word, ...]:
        return ()

    def close(self) -> None:
        self._open = None

    def _scored(self, segments: Iterable[Segment]) -> Iterator[ScoredSegment]:
        return (scored for segment in segments for scored in self._adaptation.push(segment))

    def _search(self, segments: Iterable[ScoredSegment]) -> Iterator[Pending]:
        system, decoder, graph, submit = self._system, self._system.decoder, self._graph, self._system.searchers.submit
        for start, end, scores in segments:
            timeline = Timeline([Stretch(0, start, end)], system.frame_seconds)
            if scores is None:
                yield from () if self._open else [functools.partial(Result, timeline)]
            elif not isinstance(decoder, GraphDecoder):
                yield submit(_greedy_result, decoder, scores, timeline).result
            elif graph and not graph.longest_phrase:
                utterance = _Utterance(decoder, graph, system.frame_seconds, self._foresight)
                yield submit(self._whole, utterance, scores, start, end).result
            elif graph:  # half a phrase is no phrase, so the search runs on over a cut within one
                utterance = self._open or _Utterance(decoder, graph, system.frame_seconds, None)
                self._open = None if submit(utterance.extend, scores, start, end).result() else utterance
                yield from () if self._open else [submit(utterance.result).result]

    def _whole(self, utterance: "_Utterance", scores: Iterator[Array], start: float, end: float) -> Result:
        utterance.extend(scores, start, end)
        result = utterance.result()
        if self._wants_words:
            result.consensus()
        return result


class _Utterance:
    """The search of one or more segments."""

    def __init__(
        self, decoder: GraphDecoder, graph: WordGraph, frame_seconds: float, foresight: PhoneLoop | None
    ) -> None:
        self._foresight = foresight
        self._decoder, self._graph, self._frame_seconds = decoder, graph, frame_seconds
        self._stretches: list[Stretch] = []
        self._greedy_path: list[int] = []

    @functools.cached_property
    def _search(self) -> BeamSearch:
        """The search, which is borrowed only when a thread takes this up, so that waiting segments cost no memory."""
        return self._decoder.searches.start(self._graph.graph, self._foresight)

    def extend(self, scores: Iterator[Array], start: float, end: float) -> bool:
        """Search one more segment. Returns whether it ends between two phrases."""
        self._stretches.append(Stretch(self._search.frames, start, end))
        for block in _in_pieces(scores) if self._foresight else scores:
            self._search.advance(block)
            self._greedy_path += [] if self._decoder.blank is None else block.argmax(axis=1).tolist()
        if not self._search.has_tokens:
            raise NoPathError("no path of the graph is as long as the speech")
        return self._search.relative_cost() <= BETWEEN_PHRASES_COST

    def result(self) -> LatticeResult:
        pool, timeline = self._decoder.searches, Timeline(self._stretches, self._frame_seconds)
        result = lattice_result(self._decoder, pool, self._search, self._graph, timeline)
        pool.release(self._search)
        result.greedy_path = self._greedy_path
        return result


def _in_pieces(scores: Iterator[Array]) -> Iterator[Array]:
    """The same scores in pieces of one length, so that what foresight sees does not depend on the network's blocks."""
    held: list[Array] = []
    for block in scores:
        held.append(block.copy())
        while sum(map(len, held)) >= _FORESEEN_FRAMES:
            piece, *held = np.split(np.concatenate(held), [_FORESEEN_FRAMES])
            yield piece
    if held:
        yield np.concatenate(held)


def _greedy_result(decoder: Greedy, scores: Iterator[Array], timeline: Timeline) -> Result:
    """Read a CTC model's best token of each frame. A word is as sure as its least sure token."""
    matrix = np.concatenate([block.copy() for block in scores])
    sureness = 1 / np.exp(matrix - matrix.max(axis=1, keepdims=True)).sum(axis=1)
    words = (
        timeline.word(word, tokens[0].start, tokens[-1].stop, min(float(sureness[frames].max()) for frames in tokens))
        for word, tokens in decoder.words(matrix.argmax(axis=1).tolist())
    )
    return Result(timeline, words, float(np.log(sureness).sum(dtype=float)))
