"""A whole recording on its way to words: cut into segments, adapted to in turn, and searched side by side."""

import bisect
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from bridge.asr.decoders import FrameWord, GraphDecoder
from bridge.asr.phrases import BETWEEN_PHRASES_COST
from bridge.asr.segments import Segment, Segmenter
from bridge.asr.token_check import SAMPLE_UTTERANCES, noting_path
from bridge.asr.transcriber import Transcriber, timed
from bridge.audio.headerless import headerless_kind
from bridge.audio.resampler import Resampler
from bridge.audio.samples import MOST_CHANNELS, Mixer
from bridge.errors import InputError
from bridge.files import open_seekable
from bridge.forward.request import Utterance
from bridge.forward.transcript import Advance, FileRequest, Transcript, Word
from bridge.kaldi.objects import Array
from bridge.search.beam_search import BeamSearch

# No word is shorter. An exported network's convolutions may need more, so its input is padded.
_SHORTEST_SECONDS, _SHORTEST_EXPORTED_SECONDS = 0.1, 0.3

InTurn = Callable[[Callable[[], Any]], Any]
"""Runs a step of a recording's work, when it is that recording's turn, and gives its result."""


def _at_once(step: Callable[[], Any]) -> Any:
    return step()


class Recording:
    """One speaker's audio, or the mix of a file's channels."""

    def __init__(self, transcriber: Transcriber) -> None:
        self._transcriber, self._input = transcriber, transcriber.input
        self._mixer, self._resampler = Mixer(), Resampler(self._input.rate, self._input.rate)
        step = self._input.shift * transcriber.setup.description.subsampling
        self._segmenter = Segmenter(self._input.rate, step * -(-self._input.rate // 100 // step))
        self._normalisers, self._ivectors = self._input.normalisers(), self._input.ivectors()
        self._pauses = self._input.pause_finder()
        decoder = transcriber.decoder
        self._phrases = None
        if isinstance(decoder, GraphDecoder) and decoder.longest_phrase:
            self._phrases = _PhraseSearch(decoder, transcriber.frame_seconds)
        self._searches: deque[Future[list[Word]]] = deque()
        self._words: list[Word] = []
        self._token_check = transcriber.token_check
        self._paths: list[list[int]] = []

    def push(self, samples: Array, rate: int) -> None:
        """Take the next [samples, channels] float32, between -1 and 1. The rate may differ from the last ones'."""
        if rate != self._resampler.rate:
            self._drain()
            self._resampler = Resampler(rate, self._input.rate)
        self._decode(self._segmenter.push(self._resampler.push(self._mixer.push(samples))))

    def finish(self) -> Transcript:
        """End the recording, and wait for its words."""
        self._drain()
        self._decode(self._segmenter.finish())
        self._collect(0)
        self._check_tokens()
        return Transcript((*self._words, *(self._phrases.end() if self._phrases else ())))

    def _drain(self) -> None:
        self._decode(self._segmenter.push(self._resampler.whole(self._mixer.finish())))

    def _decode(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            if utterance := self._utterance(segment):
                scores, rate = self._transcriber.scores(utterance), self._input.rate
                if self._token_check:
                    self._paths.append([])
                    scores = noting_path(scores, self._paths[-1])
                self._search(scores, segment.start / rate, (segment.start + len(segment.samples)) / rate)
                if len(self._paths) == SAMPLE_UTTERANCES:
                    self._check_tokens()

    def _utterance(self, segment: Segment) -> Utterance | None:
        """The network's input for a segment, unless it cannot hold a word."""
        (start, samples), rate, description = segment, self._input.rate, self._transcriber.setup.description
        if len(samples) < _SHORTEST_SECONDS * rate:
            return None
        if description.origin == "onnx":
            samples = np.pad(samples, (0, max(int(_SHORTEST_EXPORTED_SECONDS * rate) - len(samples), 0)))
        if not len(features := self._input.features(samples)):
            return None
        counts = self._pauses.push(samples, len(features), is_last=True).counts if self._pauses else None
        # Normalised by itself, a pause would sound like speech.
        if counts is not None and not (counts.any() or all(step.knows_speaker for step in self._normalisers)):
            return None
        network_input = self._input.finish(features, self._normalisers, counts)
        ivector = self._transcriber.adapt(self._ivectors, features, network_input) if self._ivectors else None
        return Utterance(f"at {start / rate:.2f} s", network_input, ivector, description.sample_rate)

    def _search(self, scores: Iterator[Array], start: float, end: float) -> None:
        transcriber, phrases = self._transcriber, self._phrases

        def search() -> list[Word]:
            if phrases:
                return phrases.push(scores, start, end)
            return timed(transcriber.decoder.words(scores), start, end, transcriber.frame_seconds)

        if phrases:  # each segment may go on from the one before
            self._collect(0)
        self._searches.append(transcriber.in_background(search))
        self._collect(transcriber.threads)

    def _check_tokens(self) -> None:
        """Test a CTC graph's tokens, once, on the segments so far."""
        if self._token_check:
            self._collect(0)
            self._token_check.check_paths(self._paths)
            self._token_check, self._paths = None, []

    def _collect(self, most_waiting: int) -> None:
        while len(self._searches) > most_waiting:
            self._words += self._searches.popleft().result()


class _PhraseSearch:
    """Searches a recording's segments for phrases. Half a phrase is no phrase, so it runs on over a cut within one."""

    def __init__(self, decoder: GraphDecoder, frame_seconds: float) -> None:
        self._decoder, self._frame_seconds = decoder, frame_seconds
        self._search: BeamSearch | None = None
        self._segments: list[tuple[int, float, float]] = []
        """Each one's first frame in the search, and its start and end in seconds."""

    def push(self, scores: Iterator[Array], start: float, end: float) -> list[Word]:
        """The words that the next segment settles."""
        self._segments.append((self._search.frames if self._search else 0, start, end))
        self._search = self._decoder.extend(self._search, scores)
        return self.end() if self._search.relative_cost() <= BETWEEN_PHRASES_COST else []

    def end(self) -> list[Word]:
        """The words that are not settled yet."""
        words = list(map(self._timed, self._decoder.end(self._search))) if self._search else []
        self._search, self._segments = None, []
        return words

    def _timed(self, word: FrameWord) -> Word:
        def within_segment_of(frame: int) -> Word:
            first, *seconds = self._segments[bisect.bisect(self._segments, frame, key=lambda each: each[0]) - 1]
            moved = word._replace(start=word.start - first, end=word.end - first)
            return timed([moved], seconds[0], seconds[1], self._frame_seconds)[0]

        start, end = within_segment_of(word.start), within_segment_of(max(word.end - 1, word.start))
        return Word(word.word, start.start, end.end, start.confidence)


def transcribe_blocks(
    transcriber: Transcriber, blocks: Iterable[tuple[Array, int]], *, split_channels: bool, in_turn: InTurn = _at_once
) -> list[Transcript]:
    """A transcript of the mixed channels of blocks of [samples, channels] and their rates, or one of each channel."""
    recordings: list[Recording] = []
    chosen = transcriber.input.channel
    for samples, rate in blocks:
        if (count := samples.shape[1]) > MOST_CHANNELS and split_channels:
            raise InputError(f"it has {count} channels: expected at most {MOST_CHANNELS}")
        if chosen is not None and count > 1 and not split_channels:
            if chosen >= count:
                raise InputError(f"it has {count} channels, but the model's features are to be of --channel={chosen}")
            samples = samples[:, chosen : chosen + 1]
        parts = np.hsplit(samples, count) if split_channels else [samples]
        recordings = recordings or [Recording(transcriber) for _ in parts]
        if len(parts) != len(recordings):
            raise InputError(f"it goes from {len(recordings)} channels to {count}, so they cannot be told apart")
        for recording, part in zip(recordings, parts, strict=True):
            in_turn(functools.partial(recording.push, part, rate))
    return [in_turn(recording.finish) for recording in recordings] or [Transcript(())]


def transcribe_file(
    transcriber: Transcriber, path: Path, request: FileRequest, advance: Advance = lambda _: None
) -> list[Transcript]:
    """What `transcribe_blocks` gives for an audio file. `-` is stdin."""
    from bridge.audio.files import AudioFile  # arrays and live streams need no FFmpeg

    with open_seekable(path) as file:
        audio = AudioFile(file, request.headerless or headerless_kind(path))

        def blocks() -> Iterator[tuple[Array, int]]:
            for block in audio.blocks():
                advance(audio.share_read)
                yield block

        return transcribe_blocks(transcriber, blocks(), split_channels=request.split_channels)
