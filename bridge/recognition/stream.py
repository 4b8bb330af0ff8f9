"""One recording on its way to words. Files, live audio, a server's calls and a decode's jobs all use this."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from bridge.arrays import Array
from bridge.audio.packets import Packet, PcmReader
from bridge.audio.resampler import Resampler
from bridge.audio.samples import Mixer, as_blocks, check_rate
from bridge.errors import InputError
from bridge.recognition.adaptation import SEGMENT_ADAPTATIONS
from bridge.recognition.alignment import TextListener
from bridge.recognition.listening import Listener, Pending
from bridge.recognition.live_steps import StepListener
from bridge.recognition.result import Result
from bridge.recognition.segmenters import SEGMENTERS
from bridge.recognition.whole_segments import SegmentListener
from bridge.system.decoders import GraphDecoder
from bridge.system.system import System
from bridge.transcripts.request import Request
from bridge.transcripts.transcript import Transcript


class Policy(NamedTuple):
    """All that differs between recognisers: where utterances end, and how the speaker is learnt."""

    segmenter: str
    adaptation: str


POLICIES = {
    "transcribe": Policy("pauses", "whole"),
    "live": Policy("endpoints", "running"),
    "decode": Policy("given", "kaldi"),
}


class Stream:
    """Recognises one speaker's audio, with options of its own. Results do not depend on how the audio arrives.

    The caller pushes audio and gets results back, and needs no thread for that. Only one thread may use it at a time.
    """

    def __init__(self, system: System, rate: int, request: Request, policy: Policy) -> None:
        check_rate(rate)
        self.listener = _listener(system, request, policy)
        self._rate, self._model_rate = rate, system.features.rate
        self._reader, self._mixer, self._resampler = PcmReader(rate), Mixer(), Resampler(rate, self._model_rate)
        self._earlier_seconds, self._samples, self._is_closed = 0.0, 0, False
        self.is_endpoint = False
        """Whether the last call of `accept` ended an utterance."""
        self.on_audio: Callable[[Array], object] = lambda _: None
        """Is shown the samples once their channels are mixed, at their own rate."""

    @property
    def seconds(self) -> float:
        """The audio so far."""
        return self._earlier_seconds + self._samples / self._resampler.rate

    def accept(self, audio: Packet) -> list[Result]:
        """Take more audio, and return a result for each utterance that ended in it, also one with no words.

        `audio` is bytes of 16-bit mono samples, or an array as for `Recognizer.transcribe`, of any length.
        """
        results = _results(self.feed(audio))
        self.is_endpoint = bool(results)
        return results

    def feed(self, audio: Packet) -> Iterator[Pending | None]:
        """Like `accept`, for our own fronts: it gives the listener's own steps."""
        self._require_open()
        is_bytes = isinstance(audio, bytes | bytearray | memoryview)
        held = np.frombuffer(self._reader.push(audio) if is_bytes else self._reader.flush(), "<i2")
        blocks = (block for part in ([held] if is_bytes else [held, audio]) for block in as_blocks(part))
        return (step for block in blocks for step in self.push(block, self._rate))

    def partial(self) -> Transcript:
        """The words so far of the utterance in progress, which may yet change."""
        self._require_open()
        return Transcript(self.listener.partial(), final=False)

    def finalize(self) -> list[Result]:
        """End the utterance in progress now, and return the remaining results. More audio may follow."""
        results = [*self.accept(np.empty(0, np.int16)), *_results(self.end())]
        self.is_endpoint = False
        return results

    def reset(self) -> None:
        """Drop the utterance in progress. What has been learnt of the speaker stays, and times go on."""
        self.finalize()

    def push(self, samples: Array, rate: int) -> Iterator[Pending | None]:
        """Like `feed`, for [samples, channels] float32 at any rate."""
        self._require_open()
        if rate != self._resampler.rate:
            yield from self.listener.push(self._drain(rate), self.seconds)
        self._samples += len(samples)
        self.on_audio(mixed := self._mixer.push(samples))
        yield from self.listener.push(self._resampler.push(mixed), self.seconds)

    def end(self, *, flush: bool = True) -> Iterator[Pending | None]:
        """Like `finalize`, for our own fronts. Without `flush`, results may wait for `listener.flush`."""
        self._require_open()
        yield from self.listener.end(self._drain(self._resampler.rate), self.seconds)
        yield from self.listener.flush() if flush else ()

    def close(self) -> None:
        """Give back the search's memory. An utterance in progress is dropped."""
        if not self._is_closed:
            self._is_closed = True
            self.listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drain(self, next_rate: int) -> Array:
        """The samples that the mixer and the resampler still hold."""
        rest, self._earlier_seconds, self._samples = self._resampler.whole(self._mixer.finish()), self.seconds, 0
        self._resampler = Resampler(next_rate, self._model_rate)
        return rest

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("the stream is closed")


def _results(steps: Iterable[Pending | None]) -> list[Result]:
    return [pending() for pending in list(filter(None, steps))]


def _listener(system: System, request: Request, policy: Policy) -> Listener:
    if policy == POLICIES["live"]:
        return StepListener(system, system.live.decoder.graphs.hearing(request), request.endpoint)
    if policy.segmenter not in SEGMENTERS or policy.adaptation not in SEGMENT_ADAPTATIONS:
        raise InputError(
            f"expected the segmenter endpoints with the adaptation running, or {' or '.join(SEGMENTERS)} with "
            f"{' or '.join(SEGMENT_ADAPTATIONS)}; found {policy.segmenter} with {policy.adaptation}"
        )
    if request.endpoint:
        raise InputError("endpoint options need the segmenter endpoints")
    decoder = system.decoder if isinstance(system.decoder, GraphDecoder) else None
    if (request.phrases or request.vocabulary or request.text) and not decoder:
        raise InputError("the model has no graph, which phrases, a vocabulary or a text need: see `mkgraph`")
    rate, frame = system.features.rate, system.features.shift * system.setup.description.subsampling
    segmenter = SEGMENTERS[policy.segmenter](rate, frame * -(-rate // 100 // frame))
    graph = decoder.graphs.hearing(Request() if request.text else request) if decoder else None
    adaptation = SEGMENT_ADAPTATIONS[policy.adaptation](system)
    if decoder and request.text:
        return TextListener(decoder, request, segmenter, adaptation, system.frame_seconds)
    # Kaldi's adaptation is for Kaldi's results, which take its pruning too.
    foresight = decoder.graphs.foresight(graph) if decoder and graph and policy.adaptation != "kaldi" else None
    return SegmentListener(system, graph, segmenter, adaptation, wants_words=request.wants_words, foresight=foresight)
