"""What the recognition of an utterance gives: a lattice, from which its words and alternatives are worked out."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.lattice.consensus import consensus
from bridge.lattice.lattice import Lattice, no_words
from bridge.lattice.nbest import paths_by_cost
from bridge.lattice.paths import CheapestPaths, path_alignment, path_words, total_costs
from bridge.lattice.writer import lattice_bytes
from bridge.lm.phrases import UNKNOWN_ID
from bridge.system.graphs import GraphWords
from bridge.transcripts.request import check_nbest
from bridge.transcripts.transcript import Alternative, Word

# As in Vosk, the graph counts for a little less among a lattice's paths than it did in the search.
GRAPH_SCALE = 0.9
# With a list of phrases, very many paths may differ only in how many unknown words they have in a row.
_PATHS_AN_ALTERNATIVE = 50


class Stretch(NamedTuple):
    """Some frames of an utterance that follow each other in the recording too."""

    first_frame: int
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """Where an utterance's frames lie in its recording. Silence may have been left out between its stretches."""

    stretches: Sequence[Stretch]
    frame_seconds: float

    def word(self, text: str, start: int, end: int, confidence: float = 0.0) -> Word:
        """The word that spans those frames."""
        return Word(text, self._seconds(start, start), self._seconds(end, max(end - 1, start)), round(confidence, 4))

    def _seconds(self, frame: int, neighbour: int) -> float:
        """The time at which `frame` begins, in the stretch that has the frame `neighbour`."""
        first, start, end = self.stretches[bisect.bisect(self.stretches, neighbour, key=lambda each: each[0]) - 1]
        return round(min(start + (frame - first) * self.frame_seconds, end), 3)


class _Found(NamedTuple):
    word_id: int
    start: int
    end: int
    confidence: float = 0.0


class PartialWords:
    """Spells and times an utterance's best path at each step. Most of its words are those of the step before."""

    def __init__(self) -> None:
        self._known: dict[_Found, Word] = {}
        self._start = 0.0

    def of(self, ids: Sequence[int], alignment: Array, words: GraphWords, timeline: Timeline) -> tuple[Word, ...]:
        """The words of a path so far. A graph may give a word before its sounds: that one waits."""
        spans = zip(ids, words.spans(ids, alignment), strict=True)
        found = _joined(_Found(word, start, end) for word, (start, end) in spans if end > start)
        known = self._known if self._start == timeline.stretches[-1].start else {}
        self._known = {each: known.get(each) or _spelled([each], words, timeline)[0] for each in found}
        self._start = timeline.stretches[-1].start
        return tuple(self._known[each] for each in found)


def _spelled(found: Iterable[_Found], words: GraphWords, timeline: Timeline) -> tuple[Word, ...]:
    """Spell and time word ids."""
    return tuple(timeline.word(words.spell(word.word_id), *word[1:]) for word in _joined(found))


def _joined(found: Iterable[_Found]) -> list[_Found]:
    """The same words, but that a stretch of speech which is outside a list of phrases is one unknown word."""
    joined: list[_Found] = []
    for word in found:
        if joined and word.word_id == joined[-1].word_id == UNKNOWN_ID:
            joined[-1] = joined[-1]._replace(end=word.end, confidence=max(word.confidence, joined[-1].confidence))
        else:
            joined.append(word)
    return joined


class Result:
    """One utterance, as it was recognised. It may have no words."""

    def __init__(self, timeline: Timeline, words: Iterable[Word] = (), score: float | None = None) -> None:
        """Make a result with no lattice: of an utterance with no speech, or of a greedy reading with its `score`."""
        self._timeline, self._words, self._score = timeline, tuple(words), score
        self.greedy_path: list[int] = []
        """For a CTC model with a graph, the best column of each frame."""

    @property
    def start(self) -> float:
        """Where its audio begins, in seconds from the start of the stream."""
        return round(self._timeline.stretches[0].start, 3)

    @property
    def end(self) -> float:
        """Where its audio ends."""
        return round(self._timeline.stretches[-1].end, 3)

    @property
    def words(self) -> tuple[Word, ...]:
        """The words with the fewest expected errors, with their times and confidences."""
        return self._words

    @property
    def text(self) -> str:
        """The words, with spaces between them."""
        return " ".join(word.word for word in self.words)

    def alternatives(self, count: int, graph_scale: float = 1.0) -> list[Alternative]:
        """Up to `count` readings with distinct texts, best first. The best may differ from `words`."""
        check_nbest(count)
        words = tuple(Word(word.word, word.start, word.end, 0.0) for word in self.words)
        return [Alternative(words, round(self._score or 0.0, 4))][:count]

    def lattice(self) -> bytes:
        """A binary CompactLattice, as Kaldi's decoders write: with word ids, and with no acoustic scale."""
        return lattice_bytes(self.unscaled_lattice())

    def unscaled_lattice(self) -> Lattice:
        """The arrays that `lattice` encodes."""
        if self._score is not None:
            raise InputError("the model has no graph, so it makes no lattice")
        return no_words()


class LatticeResult(Result):
    """The result of a search. Nothing is worked out from its lattice until it is asked for."""

    def __init__(
        self,
        lattice: Lattice,
        acoustic_scale: float,
        words: GraphWords,
        timeline: Timeline,
        best_ids: Sequence[int] = (),
        graph_scale: float = GRAPH_SCALE,
    ) -> None:
        """Keep a `lattice` whose acoustic costs have been multiplied by `acoustic_scale`."""
        super().__init__(timeline)
        self._lattice, self._acoustic_scale, self._graph_words = lattice, acoustic_scale, words
        self._graph_scale = graph_scale
        self._consensus: list[_Found] | None = None
        self.best_ids = best_ids
        """The words of the best path, with ties broken as Kaldi's decoders break them."""

    @property
    def words(self) -> tuple[Word, ...]:
        return _spelled(self.consensus(), self._graph_words, self._timeline)

    @property
    def word_ids(self) -> list[int]:
        """The ids of `words`."""
        return [word.word_id for word in self.consensus()]

    def consensus(self) -> list[_Found]:
        """Work out the words, unless that has been done. Each takes its times from the best path that has it."""
        if self._consensus is not None:
            return self._consensus
        words: list[_Found] = []
        on_path = functools.cache(self._on_path)
        for each in consensus(self._lattice, total_costs(self._lattice, self._graph_scale)):
            _, start, end, _ = on_path(tuple(each.path))[each.position]
            if words and self._graph_words.aligner:  # neighbours may come from different paths, and then overlap
                start = max(start, words[-1].start + 1)
                words[-1] = words[-1]._replace(end=min(words[-1].end, start))
            words.append(_Found(each.word, start, max(end, start + 1), each.confidence))
        self._consensus = words
        return words

    def best_path(self) -> tuple[Word, ...]:
        """The words of the likeliest path, which are the first alternative's."""
        return self._path_words(CheapestPaths(self._lattice, total_costs(self._lattice)).best)

    def alignment(self) -> tuple[float, Array]:
        """When the first frame begins, and the transition-id of each frame on the likeliest path."""
        path = CheapestPaths(self._lattice, total_costs(self._lattice)).best
        return self._timeline.word("", 0, 0).start, path_alignment(self._lattice, path)

    def alternatives(self, count: int, graph_scale: float = 1.0) -> list[Alternative]:
        check_nbest(count)
        found: dict[str, Alternative] = {}
        for cost, path in itertools.islice(
            paths_by_cost(self._lattice, total_costs(self._lattice, graph_scale)), count * _PATHS_AN_ALTERNATIVE
        ):
            alternative = Alternative(self._path_words(path), round(-cost, 4))
            found.setdefault(alternative.text, alternative)
            if len(found) == count:
                break
        return list(found.values())

    def unscaled_lattice(self) -> Lattice:
        (copy := self._lattice._replace(arcs=self._lattice.arcs.copy())).remove_acoustic_scale(self._acoustic_scale)
        return copy

    def _path_words(self, path: list[int]) -> tuple[Word, ...]:
        return _spelled(self._on_path(tuple(path)), self._graph_words, self._timeline) if path else ()

    def _on_path(self, arcs: tuple[int, ...]) -> list[_Found]:
        ids, alignment = path_words(self._lattice, list(arcs)), path_alignment(self._lattice, list(arcs))
        return [_Found(word, *span) for word, span in zip(ids, self._graph_words.spans(ids, alignment), strict=True)]
