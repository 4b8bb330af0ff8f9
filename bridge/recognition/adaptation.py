"""How a stream learns its speaker, by CMVN and i-vectors, on the way from whole segments to the network's scores."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol

import numpy as np

from bridge.arrays import Array
from bridge.features.ivector import SILENCE_WEIGHT
from bridge.features.pauses import PauseFinder
from bridge.forward.request import Utterance
from bridge.recognition.segmenters import Segment
from bridge.system.system import System

# No word is shorter. An exported network's convolutions may need more, so its input is padded.
_SHORTEST_SECONDS, _SHORTEST_EXPORTED_SECONDS = 0.1, 0.3


class ScoredSegment(NamedTuple):
    """A segment's place in the recording, in seconds, and the network's output for it."""

    start: float
    end: float
    scores: Iterator[Array] | None
    """None if it cannot hold a word."""


class SegmentAdaptation(Protocol):
    """Takes one speaker's segments in turn, and gives each of them back once, in order."""

    def push(self, segment: Segment) -> Iterator[ScoredSegment]:
        """The segments that can be scored now."""

    def flush(self) -> Iterator[ScoredSegment]:
        """The segments that were waiting for more of the speaker."""


class WholeAdaptation:
    """Adapts each segment to all of the speech in it, and to that before it. Long pauses hardly count."""

    def __init__(self, system: System) -> None:
        self._system, self._pipeline = system, system.features
        self._normalisers, self._ivectors = self._pipeline.normalisers(), self._pipeline.ivectors()
        # With no statistics there is nothing for pauses to spoil. A waveform model, whose frames are samples, has none.
        has_statistics = self._normalisers or self._ivectors
        self._pauses = PauseFinder(self._pipeline.rate, self._pipeline.shift) if has_statistics else None

    def push(self, segment: Segment) -> Iterator[ScoredSegment]:
        utterance = self._utterance(segment)
        scores = self._system.scores(utterance) if utterance else None
        yield ScoredSegment(*segment.seconds(self._pipeline.rate), scores)

    def flush(self) -> Iterator[ScoredSegment]:
        return iter(())

    def _utterance(self, segment: Segment) -> Utterance | None:
        samples, rate, description = segment.samples, self._pipeline.rate, self._system.setup.description
        if len(samples) < _SHORTEST_SECONDS * rate:
            return None
        if description.origin == "onnx":
            samples = np.pad(samples, (0, max(int(_SHORTEST_EXPORTED_SECONDS * rate) - len(samples), 0)))
        if not len(features := self._pipeline.compute(samples)):
            return None
        counts = (
            self._pauses.push(samples, len(features), is_last=True).counts
            if self._pauses
            else np.ones(len(features), bool)
        )
        # Normalised by itself, a pause would sound like speech.
        if not (counts.any() or all(step.knows_speaker for step in self._normalisers)):
            return None
        network_input = self._pipeline.finish(features, self._normalisers, counts)
        speaker, weights = self._ivectors, np.where(counts, 1, SILENCE_WEIGHT)
        ivector = speaker.whole(speaker.posteriors(features), weights) if speaker else None
        return Utterance(f"at {segment.start / rate:.2f} s", network_input, ivector, description.sample_rate)


@dataclass
class _Waiting:
    """Segments' features, kept in a file with no name, since a speaker may have hours of them."""

    file: IO[bytes]
    places: list[tuple[float, float]]


class KaldiAdaptation:
    """Adapts as Kaldi's recipes do: with online i-vectors, and CMVN by all of the speaker's frames, pauses included.

    So if the model has speaker CMVN, no segment is scored until `flush`.
    """

    def __init__(self, system: System) -> None:
        self._system, self._pipeline = system, system.features
        self._online_cmvn, self._speaker_cmvn = self._pipeline.online_cmvn(), self._pipeline.speaker_cmvn()
        self._ivectors = self._pipeline.ivectors()
        self._waiting: _Waiting | None = None

    def push(self, segment: Segment) -> Iterator[ScoredSegment]:
        features, place = self._pipeline.compute(segment.samples), segment.seconds(self._pipeline.rate)
        if not self._speaker_cmvn:
            yield ScoredSegment(*place, self._scores(features, place))
            return
        self._speaker_cmvn.count(features)
        self._waiting = self._waiting or _Waiting(tempfile.SpooledTemporaryFile(1 << 24), [])  # noqa: SIM115
        np.save(self._waiting.file, features)
        self._waiting.places.append(place)

    def flush(self) -> Iterator[ScoredSegment]:
        if waiting := self._waiting:
            self._waiting = None
            with waiting.file as file:
                file.seek(0)
                yield from (ScoredSegment(*place, self._scores(np.load(file), place)) for place in waiting.places)

    def _scores(self, features: Array, place: tuple[float, float]) -> Iterator[Array] | None:
        if not len(features):
            return None
        ivectors = self._ivectors.online(self._ivectors.posteriors(features)) if self._ivectors else None
        if self._online_cmvn:
            features = self._online_cmvn.apply(features)
        if self._speaker_cmvn:
            features = self._speaker_cmvn.as_kaldi(features)
        rate, extractor = self._system.setup.description.sample_rate, self._pipeline.extractor
        utterance = Utterance(f"at {place[0]:.2f} s", self._pipeline.finish(features, []), ivectors, rate)
        scores = self._system.scores(utterance, extractor.options.ivector_period if extractor else 0)
        # Started here, the network works on this segment while the one before is searched.
        return itertools.chain([next(scores)], scores)


SEGMENT_ADAPTATIONS: dict[str, Callable[[System], SegmentAdaptation]] = {
    "whole": WholeAdaptation,
    "kaldi": KaldiAdaptation,
}
