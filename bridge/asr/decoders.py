"""From one segment's scores to its words: through a graph, or greedily for a CTC model that has none."""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum
from typing import NamedTuple, Self

import numpy as np

from bridge.asr.graphs import Graphs
from bridge.asr.phrases import UNKNOWN_ID
from bridge.asr.rescoring import Rescorer
from bridge.asr.setup import DecodeSetup, ModelSetup
from bridge.ctc.alphabet import Alphabet
from bridge.ctc.graph import CtcGraph
from bridge.ctc.greedy import Greedy
from bridge.errors import InputError, NoPathError, error_context
from bridge.forward.phrases import check_phrases
from bridge.kaldi.objects import Array, open_object
from bridge.kaldi.tokens import read_tokens
from bridge.kaldi.transition_model import TransitionModel
from bridge.search.beam_search import BeamSearch
from bridge.search.consensus import consensus
from bridge.search.determinize import determinize
from bridge.search.options import SearchOptions
from bridge.search.paths import path_alignment, path_words

# As in Vosk, the graph counts for a little less among a lattice's paths than it did in the search.
GRAPH_SCALE = 0.9
# Telling speech from silence takes only a rough search.
_ROUGH_BEAM, _ROUGH_ACTIVE = 8.0, 500
_MOST_SPARE = 8

_SearchKind = Enum("_SearchKind", "ROUGH FULL LIVE")


class FrameWord(NamedTuple):
    """A word, with its times in frames of the scores."""

    word: str
    start: int
    end: int
    confidence: float


class _Found(NamedTuple):
    word_id: int
    start: int
    end: int
    confidence: float


class GraphDecoder:
    """Searches a graph, and takes the words with the fewest expected errors. Any number of threads may use it."""

    def __init__(self, setup: DecodeSetup, stack: ExitStack) -> None:
        with open_object(setup.transition_model) as reader:
            self._transitions = TransitionModel.read(reader)
        self._options = SearchOptions(**setup.beams.search_options)
        self._options.validate()
        self._rescorer = Rescorer(setup.rescoring) if setup.rescoring else None
        if self._rescorer:
            stack.callback(self._rescorer.close)
        self._graphs = Graphs(setup, self._transitions, stack)
        self._graph, self._word, self.aligner = self._graphs.own
        self._rough_options = replace(
            self._options,
            beam=min(self._options.beam, _ROUGH_BEAM),
            lattice_beam=0.1,
            max_active=_ROUGH_ACTIVE,
            min_active=min(self._options.min_active, _ROUGH_ACTIVE),
        )
        # A search's memory serves the next one, since fresh pages cost a twentieth of a short stream's time.
        self._spare: dict[_SearchKind, deque[BeamSearch]] = {kind: deque(maxlen=_MOST_SPARE) for kind in _SearchKind}
        self._blank = setup.ctc.alphabet.blank if setup.ctc else None
        self.longest_phrase = 0
        """In words; 0 if it has no list of phrases."""

    def with_phrases(self, phrases: Iterable[str] | None) -> Self:
        """One that hears only these phrases, and the unknown word; for None, this one."""
        if phrases is None:
            return self
        decoder = copy.copy(self)
        decoder._graph, decoder._word, decoder.aligner = self._graphs.for_phrases(listed := check_phrases(phrases))
        decoder._rescorer, decoder.longest_phrase = None, max(phrase.count(" ") + 1 for phrase in listed)
        return decoder

    def silent_frames(self, scores: Iterable[Array]) -> Array | None:
        """For each frame, whether a rough search puts it between words. None if that cannot be told."""
        search = self._start(_SearchKind.ROUGH)
        for block in scores:
            search.advance(block)
        alignment = search.best_path(use_finals=False).alignment if search.has_tokens else None
        self._spare[_SearchKind.ROUGH].append(search)
        return self.aligner.is_silence(alignment) if self.aligner and alignment is not None else None

    def words(self, scores: Iterable[Array]) -> list[FrameWord]:
        """Without an aligner, each word spans the whole segment."""
        return self.end(self.extend(None, scores))

    def extend(self, search: BeamSearch | None, scores: Iterable[Array]) -> BeamSearch:
        """Search `scores`, going on from what an earlier call gave, if anything."""
        search = search or self._start(_SearchKind.FULL)
        for block in scores:
            search.advance(block)
        if not search.has_tokens:
            raise NoPathError("no path of the graph is as long as the speech")
        return search

    def end(self, search: BeamSearch) -> list[FrameWord]:
        """The words of what `extend` gave, which is then spent."""
        words = self.final_words(search)
        self._spare[_SearchKind.FULL].append(search)
        return words

    def start_live(self) -> BeamSearch:
        """A search of a stream's own, at the start of an utterance."""
        return self._start(_SearchKind.LIVE)

    def end_live(self, search: BeamSearch) -> None:
        """Take back what `start_live` gave."""
        self._spare[_SearchKind.LIVE].append(search)

    def restart(self, search: BeamSearch) -> None:
        """Begin an utterance."""
        search.start(self._graph)

    def is_silence(self, alignment: Array, phones: Sequence[int]) -> Array:
        """For each frame of a path, whether it is a CTC model's blank, or else in a phone of silence."""
        if self._blank is None and self.aligner:
            return self.aligner.is_silence(alignment, phones)
        return np.asarray(self._transitions.pdfs[alignment] == self._blank)

    def partial_words(self, words: list[int], alignment: Array) -> list[FrameWord]:
        """The words of a best path so far, with no confidences. A graph may give a word early: that one waits."""
        spans = self.aligner.spans(words, alignment) if self.aligner else [(0, len(alignment))] * len(words)
        return self._spelled((word, *span, 0.0) for word, span in zip(words, spans, strict=True) if span[1] > span[0])

    def final_words(self, search: BeamSearch) -> list[FrameWord]:
        """End the utterance of a search that has tokens."""
        search.finish()
        frames = search.frames
        lattice, _ = determinize(search.take_lattice(), self._transitions, self._options)
        if self._rescorer:
            lattice = self._rescorer.rescore(lattice)
        words: list[_Found] = []
        spans: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for found in consensus(lattice, GRAPH_SCALE * lattice.arcs["graph"].astype(float) + lattice.arcs["acoustic"]):
            start, end = 0, frames
            if self.aligner:
                if (path := tuple(found.path)) not in spans:
                    spans[path] = self.aligner.spans(
                        path_words(lattice, found.path), path_alignment(lattice, found.path)
                    )
                start, end = spans[path][found.position]
                # Neighbours may come from different paths, and then overlap.
                if words:
                    start = max(start, words[-1].start + 1)
                    words[-1] = words[-1]._replace(end=min(words[-1].end, start))
            words.append(_Found(found.word, start, max(end, start + 1), found.confidence))
        return self._spelled(words)

    def _spelled(self, found: Iterable[tuple[int, int, int, float]]) -> list[FrameWord]:
        """A stretch of speech that is outside a list of phrases is one unknown word."""
        words: list[FrameWord] = []
        previous = 0
        for word, start, end, confidence in found:
            if word == previous == UNKNOWN_ID:
                words[-1] = words[-1]._replace(end=end, confidence=max(confidence, words[-1].confidence))
            else:
                words.append(FrameWord(self._word(word), start, end, confidence))
            previous = word
        return words

    def _start(self, kind: _SearchKind) -> BeamSearch:
        try:
            search = self._spare[kind].pop()
        except IndexError:
            options = self._rough_options if kind is _SearchKind.ROUGH else self._options
            search = BeamSearch(self._transitions, options, is_frugal=kind is _SearchKind.LIVE)
        self.restart(search)
        return search


class GreedyDecoder:
    """Reads a CTC model's best token of each frame. A word is as sure as its least sure token."""

    def __init__(self, setup: ModelSetup) -> None:
        folder, description = setup.model_folder, setup.description
        path = folder.tokens
        if not (tokens := description.tokens or (read_tokens(path) if path else ())):
            raise InputError(
                f"{folder.path} has neither a graph nor a CTC model's tokens.txt or vocab.json: "
                "name a graph's folder with --graph, or see `import --tokens`"
            )
        with error_context(str(folder.network if description.tokens else path)):
            if len(tokens) != description.output_dim:
                raise InputError(f"it has {len(tokens)} tokens, but the model has {description.output_dim} outputs")
            self._greedy = Greedy(CtcGraph(Alphabet.recognise(tokens, None, None), has_lexicon=False, words={}))

    def with_phrases(self, phrases: Iterable[str] | None) -> Self:
        """Any but None are refused."""
        if phrases is None:
            return self
        raise InputError("the model has no graph, so it has no language model for phrases to replace")

    def words(self, scores: Iterable[Array]) -> list[FrameWord]:
        """`scores` are logits or log-probabilities."""
        matrix = np.concatenate([block.copy() for block in scores])
        sureness = 1 / np.exp(matrix - matrix.max(axis=1, keepdims=True)).sum(axis=1)
        return [
            FrameWord(word, tokens[0].start, tokens[-1].stop, min(float(sureness[frames].max()) for frames in tokens))
            for word, tokens in self._greedy.words(matrix.argmax(axis=1).tolist())
        ]
