"""Gather a stream's results into transcripts: one for a whole recording, or one for each step of a live stream."""

import functools
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.audio.headerless import headerless_kind
from bridge.audio.packets import Packet, Pause, as_pcm
from bridge.audio.samples import MOST_CHANNELS, as_float
from bridge.errors import InputError
from bridge.files import open_seekable
from bridge.lattice.lattice import Lattice, concatenate
from bridge.lattice.writer import lattice_bytes
from bridge.recognition.alignment import TextListener
from bridge.recognition.listening import Pending
from bridge.recognition.result import Result
from bridge.recognition.stream import POLICIES, Stream
from bridge.system.system import System
from bridge.system.token_check import SAMPLE_UTTERANCES
from bridge.transcripts.request import Advance, Request
from bridge.transcripts.transcript import Alternative, Transcript, Word

InTurn = Callable[[Callable[[], Any]], Any]
"""Runs a step of a recording's work, when it is that recording's turn, and gives its result."""


class _Reading(NamedTuple):
    """An alternative for the utterances so far. Readings share their beginnings, which keeps long recordings cheap."""

    score: float
    words: tuple[Word, ...]
    before: "_Reading | None"

    def as_alternative(self) -> Alternative:
        parts: list[tuple[Word, ...]] = []
        reading: _Reading | None = self
        while reading:
            parts.append(reading.words)
            reading = reading.before
        return Alternative(tuple(word for words in reversed(parts) for word in words), round(self.score, 4))


class Transcription:
    """The transcript of some utterances in a row. Of each, it keeps only what the request asks for."""

    def __init__(self, request: Request, graph_scale: float = 1.0) -> None:
        """`graph_scale` is what the graph counts for in the scores of alternatives."""
        self._request, self._graph_scale = request, graph_scale
        self._words: list[Word] = []
        self._readings = [_Reading(0.0, (), None)]
        self._lattices: list[Lattice] = []

    def add(self, result: Result) -> None:
        """Take the next utterance."""
        self._words += result.words
        if self._request.wants_lattice:
            self._lattices.append(result.unscaled_lattice())
        if count := self._request.nbest:
            # The i-th best before, with the j-th best now, has i * j readings that are at least as good.
            alternatives = result.alternatives(count, self._graph_scale)
            pairs = ((old, new) for rank, old in enumerate(self._readings, 1) for new in alternatives[: count // rank])
            joined = (_Reading(old.score + new.score, new.words, old) for old, new in pairs)
            self._readings = heapq.nlargest(count, joined, key=lambda reading: reading.score)

    def transcript(self) -> Transcript:
        """The transcript of all the utterances that have been added."""
        alternatives: dict[str, Alternative] = {}
        for reading in self._readings[: self._request.nbest]:
            alternatives.setdefault((alternative := reading.as_alternative()).text, alternative)
        lattice = lattice_bytes(concatenate(self._lattices)) if self._request.wants_lattice else b""
        return Transcript(tuple(self._words), True, tuple(alternatives.values()), lattice)


class _Recording:
    """A stream that is fed as fast as the system's threads can search its segments."""

    def __init__(self, system: System, rate: int, request: Request) -> None:
        self._stream, self._threads = Stream(system, rate, request, POLICIES["transcribe"]), system.threads
        self._transcription, self._token_check = Transcription(request), system.token_check
        self._waiting: deque[Pending] = deque()
        self._greedy_paths: list[list[int]] = []

    def push(self, samples: Array, rate: int) -> None:
        self._collect(self._stream.push(samples, rate), self._threads)

    def finish(self) -> Transcript:
        self._collect(self._stream.end(), self._threads)
        self._collect([None], 0)
        self._check_tokens()
        listener = self._stream.listener
        return listener.transcript() if isinstance(listener, TextListener) else self._transcription.transcript()

    def _collect(self, steps: Iterable[Pending | None], most_waiting: int) -> None:
        for step in steps:
            self._waiting.extend(filter(None, [step]))
            while len(self._waiting) > most_waiting:
                self._transcription.add(result := self._waiting.popleft()())
                if self._token_check and result.greedy_path:
                    self._greedy_paths.append(result.greedy_path)
                if len(self._greedy_paths) == SAMPLE_UTTERANCES:
                    self._check_tokens()

    def _check_tokens(self) -> None:
        """Test a CTC graph's tokens, once, on the segments so far."""
        if self._token_check:
            self._token_check.check_paths(self._greedy_paths)
            self._token_check, self._greedy_paths = None, []


def transcribe_blocks(
    system: System, blocks: Iterable[tuple[Array, int]], request: Request, in_turn: InTurn = lambda step: step()
) -> list[Transcript]:
    """A transcript of the mixed channels of blocks of [samples, channels] and their rates, or one of each channel."""
    recordings = [_Recording(system, system.features.rate, request)]
    chosen, is_first = system.features.channel, True
    for samples, rate in blocks:
        count, parts = samples.shape[1], [samples]
        if request.split_channels:
            if count > MOST_CHANNELS:
                raise InputError(f"it has {count} channels: expected at most {MOST_CHANNELS}")
            recordings += [_Recording(system, rate, request) for _ in range(count - 1) if is_first]
            if count != len(recordings):
                raise InputError(f"it goes from {len(recordings)} channels to {count}, so they cannot be told apart")
            parts, is_first = np.hsplit(samples, count), False
        elif chosen is not None and count > 1:
            if chosen >= count:
                raise InputError(f"it has {count} channels, but the model's features are to be of --channel={chosen}")
            parts = [samples[:, chosen : chosen + 1]]
        for recording, part in zip(recordings, parts, strict=True):
            in_turn(functools.partial(recording.push, part, rate))
    return [in_turn(recording.finish) for recording in recordings]


def transcribe_file(
    system: System, path: Path, request: Request, advance: Advance = lambda _: None
) -> list[Transcript]:
    """What `transcribe_blocks` gives for an audio file. `-` is stdin."""
    from bridge.audio.files import AudioFile  # arrays and live streams need no FFmpeg

    with open_seekable(path) as file:
        audio = AudioFile(file, request.headerless or headerless_kind(path))

        def blocks() -> Iterator[tuple[Array, int]]:
            for block in audio.blocks():
                advance(audio.share_read)
                yield block

        return transcribe_blocks(system, blocks(), request)


class LiveTranscripts:
    """Gives a partial result whenever a live stream's words change, and a final one for each utterance with words."""

    def __init__(self, stream: Stream, rate: int, request: Request) -> None:
        self._stream, self._rate, self._request, self._shown = stream, rate, request, ""

    def hear(self, pcm: bytes | Pause) -> Iterator[Transcript | None]:
        """Take 16-bit samples, or end the utterance at a pause. None stands for each step that has nothing to show."""
        samples = None if pcm is Pause.PAUSE else as_float(np.frombuffer(pcm, "<i2"))[:, None]
        for step in self._stream.end() if samples is None else self._stream.push(samples, self._rate):
            if step:
                (utterance := Transcription(self._request)).add(step())
                transcript, self._shown = utterance.transcript(), ""
            elif (transcript := self._stream.partial()).text == self._shown:
                yield None
                continue
            elif transcript.words:
                self._shown = transcript.text
            yield transcript if transcript.words else None


def transcribe_live(
    system: System, packets: Iterable[Packet | Pause], rate: int, request: Request
) -> Iterator[Transcript]:
    """The results of a new live stream, each as soon as the packets that give it have been read."""
    with Stream(system, rate, request, POLICIES["live"]) as stream:
        transcripts = LiveTranscripts(stream, rate, request)
        for pcm in itertools.chain(as_pcm(packets, rate), [Pause.PAUSE]):
            yield from filter(None, transcripts.hear(pcm))
