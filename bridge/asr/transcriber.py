"""A loaded system, and the passes that turn a recording into words."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from bridge import __version__
from bridge.asr.decoders import FrameWord, GraphDecoder, GreedyDecoder
from bridge.asr.discovery import DecodeOverrides, chosen_file, find_model_setup, find_setup
from bridge.asr.network_input import NetworkInput
from bridge.asr.setup import DecodeSetup, ModelSetup
from bridge.asr.token_check import TokenCheck
from bridge.engine.engine import EngineResources
from bridge.engine.local_model import LocalModel
from bridge.features.front_end import FeatureOverrides, extractor_files
from bridge.features.ivector import SpeakerIvectors
from bridge.forward.profile import Profile
from bridge.forward.request import Options, Utterance
from bridge.forward.transcript import Word
from bridge.kaldi.objects import Array
from bridge.model.folder import ModelFolder
from bridge.model.priors import read_log_priors
from bridge.model.source import ModelSource, open_source

# As in Vosk. An i-vector is to describe the voice, not the pauses.
SILENCE_WEIGHT = 0.001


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
        self._overrides = overrides = replace(overrides, is_segmented=True)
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

    def identify(self) -> str:
        """A digest that changes whenever anything does that decides its words: a file, an option or the precision."""
        folder, overrides, extractor = self.setup.model_folder, self._overrides, self.input.extractor
        files = [*folder.decoding_parts, *(self.input.front_end.files if self.input.front_end else ())]
        files += [*(extractor_files(extractor.options) if extractor else ()), *filter(None, [self.setup.counts])]
        if isinstance(self.setup, DecodeSetup):
            files += [self.setup.transition_model, *self.setup.graph_files, *self.setup.halves]
            files += filter(None, [self.setup.graph / "words.txt", self.setup.word_alignment])
        found = {os.path.realpath(path): path.stat() for path in files if path.is_file()}
        stamps = sorted((path, status.st_size, status.st_mtime_ns) for path, status in found.items())
        options = replace(overrides, graph=None, srcdir=None, transition_model=None, features=FeatureOverrides())
        text = (
            f"{__version__} {self.model.model_id} {self.model.engine.precision} {options} {overrides.features.dither}"
        )
        return hashlib.sha256(f"{text} {stamps}".encode()).hexdigest()

    @property
    def has_word_times(self) -> bool:
        """If not, each word has the times of its whole segment."""
        return isinstance(self.decoder, GreedyDecoder) or self.decoder.aligner is not None

    def adapt(self, speaker: SpeakerIvectors, features: Array, network_input: Array) -> Array:
        """A segment's i-vector, from the speech in it and before it. A first pass finds which frames are speech."""
        posteriors, weights = speaker.posteriors(features), None
        if isinstance(self.decoder, GraphDecoder) and self.decoder.aligner:
            first = Utterance("segment", network_input, speaker.whole(posteriors, remember=False))
            if (is_silent := self.decoder.silent_frames(self.scores(first))) is not None:
                rows = np.arange(len(features)) // self.setup.description.subsampling
                weights = np.where(is_silent.take(rows, mode="clip"), SILENCE_WEIGHT, 1)
        return speaker.whole(posteriors, weights, remember=True)

    def in_background(self, task: Callable[[], list[Word]]) -> Future[list[Word]]:
        """Run a search on one of the system's threads. Tasks start in the order in which they are given."""
        return self._searchers.submit(task)

    def scores(self, utterance: Utterance) -> Iterator[Array]:
        """The network's output, in blocks. It runs when the first is asked for."""
        with closing(self.model.stream([utterance], self.options, Profile())) as outputs:
            yield from next(outputs).blocks


def timed(words: list[FrameWord], start: float, end: float, frame_seconds: float) -> list[Word]:
    """`words` in the seconds of their recording, for frames that lie between `start` and `end`."""

    def seconds(frame: int) -> float:
        return round(min(start + frame * frame_seconds, end), 3)

    return [Word(w.word, seconds(w.start), seconds(w.end), round(w.confidence, 4)) for w in words]
