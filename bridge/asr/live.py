"""Recognition of live streams: partial results as the speech goes on, and a final one as each utterance ends."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Self

import numpy as np

from bridge.asr.decoders import FrameWord, GraphDecoder
from bridge.asr.endpoint import Endpoints
from bridge.asr.live_input import InputStep, LiveInput, live_spectrum
from bridge.asr.transcriber import SILENCE_WEIGHT, Transcriber, timed
from bridge.audio.packets import Pause
from bridge.audio.resampler import Resampler
from bridge.engine.live_network import live_network
from bridge.errors import CannotStreamError, InputError, error_context
from bridge.forward.profile import Profile
from bridge.forward.transcript import Transcript
from bridge.kaldi.objects import Array

# The best path seldom changes further back than this, so those frames can be weighted for the i-vector.
_UNSETTLED_SECONDS = 0.3
_BLOCKS_A_SECOND = 100


class LiveSystem:
    """What the live streams of one system share. Any number of threads may each run one."""

    def __init__(self, transcriber: Transcriber) -> None:
        """A system that cannot stream is refused with the reason."""
        setup, self.input = transcriber.setup, transcriber.input
        try:
            self.network = live_network(transcriber.model, transcriber.options, setup.description.subsampling)
            live_spectrum(self.input)
            if not (isinstance(transcriber.decoder, GraphDecoder) and transcriber.has_word_times):
                raise InputError("it needs a graph with word_boundary.int or align_lexicon.int")
        except InputError as error:
            raise CannotStreamError(f"{setup.model_folder.network} cannot take a live stream: {error}") from None
        self.decoder = transcriber.decoder
        self.frame_seconds = transcriber.frame_seconds
        with error_context(str(setup.model_folder.path)):
            self.endpoints = Endpoints().with_options(setup.model_folder.endpoint_options)
        self.searching = threading.Semaphore(transcriber.threads)

    def with_phrases(self, phrases: Iterable[str] | None) -> Self:
        """One that shares all of this, but hears only these phrases, unless they are None."""
        system = copy.copy(self)
        system.decoder = self.decoder.with_phrases(phrases)
        if words := system.decoder.longest_phrase:
            system.endpoints = self.endpoints.for_phrases(words)
        return system


class LiveStream:
    """One stream's features, network state and search. Its results depend on its audio alone."""

    def __init__(self, system: LiveSystem, rate: int, endpoint_options: Mapping[str, object]) -> None:
        self._system, self._endpoints = system, system.endpoints.with_options(endpoint_options)
        self._rate, self._bytes, self._samples = rate, bytearray(), 0
        self._input = LiveInput(system.input, system.network.step_frames)
        self.profile = Profile()
        self._partial: list[str] = []
        self.speech_seconds = 0.0
        """The audio so far in which the search was following speech, not a pause."""
        self._begin()
        self._search = system.decoder.start_live()

    def _begin(self) -> None:
        """Make ready for audio that does not go on from any before it."""
        self._resampler = Resampler(self._rate, self._system.input.rate)
        self._network = self._system.network.start(self.profile)
        self._origin, self._first_frame, self._weighted_frames = self.seconds, 0, 0

    @property
    def seconds(self) -> float:
        """The audio so far."""
        return self._samples / self._rate

    @property
    def settled_seconds(self) -> float:
        """Where the current utterance begins. All before it is in final results."""
        start = self._origin + self._input.skipped_seconds
        return min(start + self._first_frame * self._system.frame_seconds, self.seconds)

    def push(self, pcm: bytes | Pause) -> Iterator[Transcript]:
        """The results that more 16-bit little-endian samples give. A packet may end within a sample.

        A pause ends the utterance. What is known of the speaker stays, and times go on from the last sample.
        """
        if pcm is Pause.PAUSE:
            if self.seconds > self._origin:
                yield from self.finish()
                self._input.restart()
                self._begin()
            return
        self._bytes += pcm
        block = self._rate // _BLOCKS_A_SECOND * 2
        while size := min(len(self._bytes) // block, _BLOCKS_A_SECOND) * block:
            for step in self._input.push(self._resampler.push(self._take(size)), is_last=False):
                yield from self._advance(step)

    def finish(self) -> Iterator[Transcript]:
        """The remaining results. Nothing may be pushed afterwards."""
        for step in self._input.push(self._resampler.whole(self._take(len(self._bytes) // 2 * 2)), is_last=True):
            yield from self._advance(step)

    def close(self) -> None:
        """Give up the search's memory now, since the exception that ends a stream can keep it for long."""
        self._system.decoder.end_live(self._search)
        del self._search

    def _take(self, size: int) -> Array:
        samples: Array = np.frombuffer(self._bytes[:size], "<i2") / np.float32(32768)
        del self._bytes[:size]
        self._samples += len(samples)
        return samples

    def _advance(self, step: InputStep) -> list[Transcript]:
        system, search = self._system, self._search
        scores = self._network.push(step.frames, step.ivector, is_last=step.is_last)
        with system.searching:
            for block in scores:
                search.advance(block)
            if not search.frames or not (scores or step.is_last):
                return []
            if step.is_last or not search.has_tokens:
                return self._end_utterance()
            path = search.best_path(use_finals=False)
            is_silent = system.decoder.is_silence(path.alignment, self._endpoints.silence_phones)
            trailing = int(np.append(is_silent[::-1], False).argmin()) * system.frame_seconds
            searched = sum(map(len, scores))
            self.speech_seconds += searched * system.frame_seconds * (not is_silent[-searched:].all())
            has_ended = self._endpoints.is_reached(search.frames * system.frame_seconds, trailing, search.relative_cost)
            self._weigh(is_silent if has_ended else is_silent[: -round(_UNSETTLED_SECONDS / system.frame_seconds)])
            if has_ended:
                return self._end_utterance()
            words = system.decoder.partial_words(path.words.tolist(), path.alignment)
            if (text := [word.word for word in words]) == self._partial or not words:
                return []
            self._partial = text
            return [self._transcript(words, is_final=False)]

    def _weigh(self, is_silent: Array) -> None:
        """Tell the i-vectors which of the utterance's frames, up to the end of `is_silent`, were pauses."""
        if self._input.ivectors and len(news := is_silent[max(self._weighted_frames - self._first_frame, 0) :]):
            self._input.ivectors.settle(np.where(news, SILENCE_WEIGHT, 1).repeat(self._system.network.subsampling))
            self._weighted_frames += len(news)

    def _end_utterance(self) -> list[Transcript]:
        search, decoder = self._search, self._system.decoder
        frames = search.frames
        self._weigh(np.zeros(frames, bool))
        # Where a grammar's every path has ended, there are no words to give.
        result = self._transcript(decoder.final_words(search) if search.has_tokens else [], is_final=True)
        self._first_frame, self._partial = self._first_frame + frames, []
        decoder.restart(search)
        return [result] if result.words else []

    def _transcript(self, words: list[FrameWord], *, is_final: bool) -> Transcript:
        return Transcript(tuple(timed(words, self.settled_seconds, self.seconds, self._system.frame_seconds)), is_final)


def live_results(
    system: LiveSystem, packets: Iterable[bytes | Pause], rate: int, endpoint_options: Mapping[str, object]
) -> Iterator[Transcript]:
    """The results of a stream, each as soon as the packets that give it have been read."""
    with closing(LiveStream(system, rate, endpoint_options)) as stream:
        for packet in packets:
            yield from stream.push(packet)
        yield from stream.finish()
