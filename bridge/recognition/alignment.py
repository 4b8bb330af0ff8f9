"""Give times to a known text. Each segment is searched with a grammar of the text near where the last one ended."""

import bisect
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.graph.lookahead import LookaheadGraph
from bridge.lattice.consensus import consensus
from bridge.lattice.paths import total_costs
from bridge.lexicon.graphs import spell_lexicon
from bridge.lm.known_text import OTHER_SPEECH, text_grammar
from bridge.recognition.adaptation import SegmentAdaptation
from bridge.recognition.listening import Pending
from bridge.recognition.result import Stretch, Timeline
from bridge.recognition.segmenters import Segment, Segmenter
from bridge.system.callers_words import CallersWords
from bridge.system.decoders import GraphDecoder
from bridge.transcripts.request import Request
from bridge.transcripts.transcript import AlignedWord, Phone, Transcript, Word

log = logging.getLogger(__name__)

# A segment is searched for this many words on each side of the present place. If its last seconds have none, for more.
_WINDOWS, _LOST_SECONDS = (1000, 50_000), 3.0
# Only this many words in a row show where the speaker is. Fewer, away from other words, are taken for chance.
_SURE_RUN, _LEAST_LONE_PHONES, _NEAR = 7, 7, 2
# A jump may be to a refrain's wrong copy. So the way back stays open until this many words have followed with no other.
_CONFIRMING_WORDS = 60
_MOST_OTHER_SOUNDS = 200


class _Heard(NamedTuple):
    place: int
    word: Word
    phones: tuple[Phone, ...]


class TextListener:
    """The `Listener` that aligns a request's text. It gives no results on the way, but a `transcript` at the end."""

    def __init__(
        self,
        decoder: GraphDecoder,
        request: Request,
        segmenter: Segmenter,
        adaptation: SegmentAdaptation,
        frame_seconds: float,
    ) -> None:
        self._decoder, self._text, self._frame_seconds = decoder, request.text, frame_seconds
        self._segmenter, self._adaptation, self._speller = segmenter, adaptation, decoder.graphs.speller
        words = CallersWords(self._speller, decoder.graphs.symbols, request.vocabulary)
        ids = words.add(dict.fromkeys(self._text))
        self._indices = [index for index, word in enumerate(self._text) if word in ids]
        """Which of the text's words can be said. A word's place is its position among those."""
        self._labels = np.array([ids[self._text[index]] for index in self._indices], np.int32)
        if unspoken := [word for word in dict.fromkeys(self._text) if word not in ids and any(map(str.isalnum, word))]:
            example = f"{unspoken[0][:60]!r}: {self._speller.problem(unspoken[0])}"
            log.warning("%d of the text's words get no times, such as %s", len(unspoken), example)
        commonest = np.argsort(-(uses := np.bincount(self._speller.recovered.pronunciations.sounds)), kind="stable")
        words.ways[OTHER_SPEECH] = [((sound,), 0.0) for sound in commonest[:_MOST_OTHER_SOUNDS].tolist() if uses[sound]]
        self._lexicon = spell_lexicon(self._speller.acoustics, words.lexicon_entries())
        self._aligner = words.timed_by(self._speller.aligner)
        self._heard: list[_Heard] = []
        self._position = self._landing = self._anchor = 0
        """The next word's place, where the last jump landed, and the last place that was beyond doubt."""
        self._seconds = 0.0

    def push(self, samples: Array, seconds: float) -> Iterator[Pending]:
        return self._search(self._segmenter.push(samples))

    def end(self, samples: Array, seconds: float) -> Iterator[Pending]:
        self._seconds = seconds
        return self._search([*self._segmenter.push(samples), *self._segmenter.finish()])

    def flush(self) -> Iterator[Pending]:
        return iter(())

    def partial(self) -> tuple[Word, ...]:
        return ()

    def close(self) -> None:
        self._heard = []

    def transcript(self) -> Transcript:
        """The text, with times for as many of the words that were heard as are in its order."""
        entries = [AlignedWord(word) for word in self._text]
        for place, word, phones in _in_order(self._heard):
            index = self._indices[place]
            entries[index] = AlignedWord(self._text[index], word.start, word.end, word.confidence, phones)
        return Transcript.aligned(entries, self._seconds)

    def _search(self, segments: Iterable[Segment]) -> Iterator[Pending]:
        for start, end, blocks in (scored for segment in segments for scored in self._adaptation.push(segment)):
            if blocks is None:
                continue
            scores = np.concatenate([block.copy() for block in blocks])
            timeline, (near, far) = Timeline([Stretch(0, start, end)], self._frame_seconds), _WINDOWS
            runs = self._believed_runs(scores, timeline, near)
            is_lost = end - (runs[-1][-1].word.end if runs else start) > _LOST_SECONDS
            if is_lost and max(self._position, len(self._labels) - self._position) > near:
                runs = max(runs, self._believed_runs(scores, timeline, far), key=_sure_words)
            # A jump is dear, so its first words may have been pruned. Now that its place is known, it can be cheap.
            if aims := [run[0].place for run in runs if len(run) >= _SURE_RUN and not self._goes_on(run)]:
                reach = near + max(abs(aim - self._position) for aim in aims)
                runs = max(runs, self._believed_runs(scores, timeline, reach, aims), key=_sure_words)
            for run in runs:
                self._heard += run
                if len(run) >= _SURE_RUN or self._goes_on(run):
                    self._move_to(run)
        yield from ()

    def _move_to(self, run: Sequence[_Heard]) -> None:
        if not self._goes_on(run):
            self._landing = run[0].place
        self._position = run[-1].place + 1
        if 0 <= run[0].place - self._anchor <= _NEAR or self._position - self._landing >= _CONFIRMING_WORDS:
            self._anchor = self._position

    def _believed_runs(
        self, scores: Array, timeline: Timeline, reach: int, aims: Sequence[int] = ()
    ) -> list[list[_Heard]]:
        runs = _runs(self._hear(scores, timeline, reach, aims))
        return [run for run in runs if self._goes_on(run) or sum(len(w.phones) for w in run) >= _LEAST_LONE_PHONES]

    def _goes_on(self, run: Sequence[_Heard]) -> bool:
        return 0 <= run[0].place - self._position <= _NEAR

    def _hear(self, scores: Array, timeline: Timeline, reach: int, aims: Sequence[int]) -> list[_Heard]:
        """The words within `reach` of the present place that a segment has, in the order in which they were heard."""
        pool = self._decoder.text_searches
        window = range(max(self._position - reach, 0), min(self._position + reach, len(self._labels)))
        grammar = text_grammar(self._labels, window, self._position, self._anchor, aims)
        search = pool.start(LookaheadGraph(self._lexicon, grammar))
        search.advance(scores)
        found = pool.finish(search) if search.has_tokens else None
        pool.release(search)
        if not found:
            return []
        sureness = {each.word: each.confidence for each in consensus(found.lattice, total_costs(found.lattice))}
        ids = found.path.words.tolist()
        labels = [word if word == OTHER_SPEECH else int(self._labels[word - 1]) for word in ids]
        phones, bounds = self._aligner.phones(found.path.alignment)
        heard, model = [], self._speller.phones
        for word, (start, end) in zip(ids, self._aligner.spans(labels, found.path.alignment), strict=True):
            if word != OTHER_SPEECH and end > start:
                places = range(bisect.bisect_left(bounds, start), bisect.bisect_left(bounds, end))
                sounds = [at for at in places if phones[at] != model.gap]
                edges = itertools.pairwise([*(bounds[at] for at in sounds), end])
                names = (self._speller.names[int(model.sounds[phones[at]])] for at in sounds)
                timed = (timeline.word(name, *edge) for name, edge in zip(names, edges, strict=True))
                whole = timeline.word("", start, end, sureness.get(word, 0.0))
                heard.append(_Heard(word - 1, whole, tuple(Phone(each.word, each.start, each.end) for each in timed)))
        return heard


def _runs(heard: Sequence[_Heard]) -> list[list[_Heard]]:
    """Group words that follow each other in the text too, but for a few."""
    runs: list[list[_Heard]] = []
    for each in heard:
        if not runs or not 0 < each.place - runs[-1][-1].place <= _NEAR + 1:
            runs.append([])
        runs[-1].append(each)
    return runs


def _sure_words(runs: Iterable[Sequence[_Heard]]) -> int:
    return sum(len(run) for run in runs if len(run) >= _SURE_RUN)


def _in_order(heard: Sequence[_Heard]) -> list[_Heard]:
    """The longest sequence of those words whose places rise."""
    places: list[int] = []
    lasts: list[int] = []
    befores: list[int] = []
    for index, each in enumerate(heard):
        length = bisect.bisect_left(places, each.place)
        befores.append(lasts[length - 1] if length else -1)
        places[length : length + 1], lasts[length : length + 1] = [each.place], [index]
    chain, index = [], lasts[-1] if lasts else -1
    while index >= 0:
        chain.append(heard[index])
        index = befores[index]
    return chain[::-1]
