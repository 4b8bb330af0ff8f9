"""A loaded system, and the passes that turn a recording into words."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

import numpy as np

from bridge.asr.decoders import FrameWord, GraphDecoder, GreedyDecoder
from bridge.asr.discovery import DecodeOverrides, chosen_file, find_model_setup, find_setup
from bridge.asr.network_input import NetworkInput
from bridge.asr.segments import Segment, Segmenter
from bridge.asr.setup import ModelSetup
from bridge.asr.token_check import SAMPLE_UTTERANCES, TokenCheck, noting_path
from bridge.engine.engine import EngineResources
from bridge.engine.local_model import LocalModel
from bridge.errors import InputError
from bridge.features.audio import Resampler, open_audio
from bridge.features.ivector import SpeakerIvectors
from bridge.forward.packets import MOST_CHANNELS
from bridge.forward.profile import Profile
from bridge.forward.request import Options, Utterance
from bridge.forward.transcript import Advance, Transcript, Word
from bridge.kaldi.objects import Array
from bridge.model.folder import ModelFolder
from bridge.model.priors import read_log_priors
from bridge.model.source import ModelSource, open_source

# As in Vosk. An i-vector is to describe the voice, not the pauses.
SILENCE_WEIGHT = 0.001
# No word is shorter. An exported network's convolutions may need more, so its input is padded.
_SHORTEST_SECONDS, _SHORTEST_EXPORTED_SECONDS = 0.1, 0.3


class Transcriber:
    """A model with its front end and decoder, which last as long as `stack`. Any number of threads may use it."""

    def __init__(
        self,
        folder: ModelFolder,
        source: ModelSource,
        overrides: DecodeOverrides,
        stack: ExitStack,
        load: Callable[[Options], LocalModel],
    ) -> None:
        """`load` gives the network, once all else has been found in order."""
        overrides = replace(overrides, is_segmented=True)
        setup: ModelSetup
        self.decoder: GraphDecoder | GreedyDecoder
        if overrides.graph or folder.graph or source.origin != "onnx":
            setup = find_setup(folder, source, overrides)
            self.input, self.decoder = NetworkInput(setup), GraphDecoder(setup, stack)
        else:
            setup = find_model_setup(folder, source, overrides)
            self.decoder, self.input = GreedyDecoder(setup), NetworkInput(setup)
        self.setup, self.token_check = setup, TokenCheck.of(setup)
        if self.token_check:
            self.token_check.check_folder()
        self.options = Options(
            frame_subsampling_factor=setup.subsampling,
            use_priors=True,
            log_priors=read_log_priors(setup.counts),
            no_softmax=source.origin != "nnet3",
            **setup.chunks,  # type: ignore[arg-type]
        )
        self.frame_seconds = setup.seconds_a_frame(self.input.shift / self.input.rate)
        self.model = load(self.options)
        self.threads = self.model.engine.threads
        self._searchers = ThreadPoolExecutor(self.threads, "search")
        stack.callback(self._searchers.shutdown, cancel_futures=True)

    @classmethod
    def open(cls, model: Path, overrides: DecodeOverrides, resources: EngineResources, stack: ExitStack) -> Self:
        """One with an engine of its own."""
        folder = ModelFolder.find(model.absolute(), overrides.srcdir)
        transform = chosen_file(overrides.feature_transform, folder.transform)
        source = stack.enter_context(open_source(folder.network, transform))
        return cls(
            folder, source, overrides, stack, lambda options: LocalModel.alone(resources, source, options, stack)
        )

    def with_phrases(self, phrases: Iterable[str] | None) -> Self:
        """One that shares all of this, but hears only these phrases, unless they are None."""
        transcriber = copy.copy(self)
        transcriber.decoder = self.decoder.with_phrases(phrases)
        return transcriber

    @property
    def has_word_times(self) -> bool:
        """If not, each word has the times of its whole segment."""
        return isinstance(self.decoder, GreedyDecoder) or self.decoder.aligner is not None

    def adapt(self, speaker: SpeakerIvectors, features: Array, network_input: Array) -> Array:
        """A segment's i-vector, from the speech in it and before it. A first pass finds which frames are speech."""
        posteriors, weights = speaker.posteriors(features), None
        if isinstance(self.decoder, GraphDecoder) and self.decoder.aligner:
            first = Utterance("segment", network_input, speaker.whole(posteriors, remember=False))
            if (is_silent := self.decoder.silent_frames(self._scores(first))) is not None:
                rows = np.arange(len(features)) // self.setup.description.subsampling
                weights = np.where(is_silent.take(rows, mode="clip"), SILENCE_WEIGHT, 1)
        return speaker.whole(posteriors, weights, remember=True)

    def decode(self, utterance: Utterance, start: float, end: float, path: list[int] | None) -> Future[list[Word]]:
        """Start to find the words of a segment between those seconds. `path` gets each frame's best column."""
        scores = self._scores(utterance) if path is None else noting_path(self._scores(utterance), path)
        return self._searchers.submit(lambda: timed(self.decoder.words(scores), start, end, self.frame_seconds))

    def _scores(self, utterance: Utterance) -> Iterator[Array]:
        with closing(self.model.stream([utterance], self.options, Profile())) as outputs:
            yield from next(outputs).blocks


def timed(words: list[FrameWord], start: float, end: float, frame_seconds: float) -> list[Word]:
    """`words` in the seconds of their recording, for frames that lie between `start` and `end`."""

    def seconds(frame: int) -> float:
        return round(min(start + frame * frame_seconds, end), 3)

    return [Word(w.word, seconds(w.start), seconds(w.end), round(w.confidence, 4)) for w in words]


class Recording:
    """One channel on its way to words. Its segments are adapted in turn, and then searched side by side."""

    def __init__(self, transcriber: Transcriber, rate: int) -> None:
        self._transcriber, self._input = transcriber, transcriber.input
        self._resampler = Resampler(rate, self._input.rate)
        step = self._input.shift * transcriber.setup.description.subsampling
        self._segmenter = Segmenter(self._input.rate, step * -(-self._input.rate // 100 // step))
        self._normalisers, self._ivectors = self._input.normalisers(), self._input.ivectors()
        self._searches: deque[Future[list[Word]]] = deque()
        self._words: list[Word] = []
        self._token_check = transcriber.token_check
        self._paths: list[list[int]] = []

    def push(self, samples: Array) -> None:
        """Take the next float32 samples, between -1 and 1."""
        self._decode(self._segmenter.push(self._resampler.push(samples)))

    def finish(self) -> Transcript:
        """End the recording, and wait for its words."""
        self._decode([*self._segmenter.push(self._resampler.finish()), *self._segmenter.finish()])
        self._collect(0)
        self._check_tokens()
        return Transcript(tuple(self._words))

    def _decode(self, segments: Iterable[Segment]) -> None:
        transcriber, rate, description = self._transcriber, self._input.rate, self._transcriber.setup.description
        for start, samples in segments:
            if (length := len(samples)) < _SHORTEST_SECONDS * rate:
                continue
            if description.origin == "onnx":
                samples = np.pad(samples, (0, max(int(_SHORTEST_EXPORTED_SECONDS * rate) - length, 0)))
            if not len(features := self._input.features(samples)):
                continue
            network_input = self._input.finish(features, self._normalisers)
            ivector = transcriber.adapt(self._ivectors, features, network_input) if self._ivectors else None
            utterance = Utterance(f"at {start / rate:.2f} s", network_input, ivector, description.sample_rate)
            path: list[int] | None = [] if self._token_check else None
            self._searches.append(transcriber.decode(utterance, start / rate, (start + length) / rate, path))
            self._collect(transcriber.threads)
            if path is not None:
                self._paths.append(path)
            if len(self._paths) == SAMPLE_UTTERANCES:
                self._check_tokens()

    def _check_tokens(self) -> None:
        """Test a CTC graph's tokens, once, on the segments so far."""
        if self._token_check:
            self._collect(0)
            self._token_check.check_paths(self._paths)
            self._token_check, self._paths = None, []

    def _collect(self, most_waiting: int) -> None:
        while len(self._searches) > most_waiting:
            self._words += self._searches.popleft().result()


def transcribe_audio(
    transcriber: Transcriber, source: Path | IO[bytes], split_channels: bool, advance: Advance = lambda *_: None
) -> list[Transcript]:
    """A transcript of a file's mixed channels, or one of each."""
    with open_audio(source) as audio:
        if split_channels and audio.channels > MOST_CHANNELS:
            raise InputError(f"it has {audio.channels} channels: expected at most {MOST_CHANNELS}")
        recordings = [Recording(transcriber, audio.rate) for _ in range(audio.channels if split_channels else 1)]
        for block in audio.blocks():
            for recording, samples in zip(recordings, block.T if split_channels else [block.mean(axis=1)], strict=True):
                recording.push(samples)
            advance(len(block) / max(audio.length, len(block)), len(block) / audio.rate)
        return [recording.finish() for recording in recordings]
