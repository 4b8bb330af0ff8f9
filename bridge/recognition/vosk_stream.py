"""A live stream that answers as a Vosk recogniser does. Vosk's Python API and its WebSocket protocol both use this."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from bridge.audio.packets import Packet
from bridge.errors import InputError
from bridge.recognition.live_steps import StepListener
from bridge.recognition.result import GRAPH_SCALE, Result
from bridge.recognition.stream import Stream
from bridge.recognition.transcription import Transcription
from bridge.system.system import System
from bridge.transcripts.request import Request
from bridge.transcripts.transcript import Transcript
from bridge.transcripts.vosk_json import nothing_heard, partial_json, result_json

# By then Vosk's own rules end an utterance at the end of any packet.
_LONGEST_HELD_SECONDS = 20.0


@dataclass
class VoskSettings:
    """What a caller wants in each answer. It may change these at any time."""

    words: bool = False
    partial_words: bool = False
    alternatives: int = 0
    speaker: Callable[[Sequence[Result]], Mapping[str, object]] = lambda _: {}
    """Gives the fields that describe the voice in some utterances."""


class VoskStream:
    """In Vosk an utterance lasts until its result is asked for. So ours are held until then, and given as one."""

    def __init__(self, system: System, stream: Stream, settings: VoskSettings) -> None:
        self._system, self._stream, self._settings = system, stream, settings
        self._steps = cast(StepListener, stream.listener)
        self._held: list[Result] = []
        self._is_running = self._has_endpoint = False

    def accept(self, audio: Packet) -> bool:
        """Take audio, and return whether an utterance has ended in it or before it."""
        deque(self.hear(audio), maxlen=0)
        return self.has_ended

    def hear(self, audio: Packet) -> Iterator[None]:
        """Take audio, a step at a time."""
        steps, self._is_running = self._stream.feed(audio), True
        for pending in steps:
            if pending:
                self._has_endpoint = True
                self._held += [result] if (result := pending()).words else []
            yield None

    @property
    def has_ended(self) -> bool:
        """Whether an utterance has ended since the last result."""
        return self._has_endpoint and (bool(self._held) or not self._steps.partial())

    @property
    def is_between_utterances(self) -> bool:
        """Whether ending the utterance now would cut no speech in two that Vosk would not."""
        is_overdue = self._held and self._stream.seconds - self._held[0].start > _LONGEST_HELD_SECONDS
        return bool(is_overdue or not self._steps.partial())

    def partial(self) -> str:
        """The words since the last result."""
        if not self._is_running:
            return self._nothing()
        words = (*(word for result in self._held for word in result.words), *self._steps.partial())
        return partial_json(Transcript(words, final=False), has_words=self._wants_times(self._settings.partial_words))

    def result(self) -> str:
        """The utterances that have ended, and the one in progress unless that is only the silence after them."""
        return self.ended() if self._has_endpoint and not self._steps.partial() else self.final()

    def final(self) -> str:
        """The result of all the audio so far. More may follow."""
        self._held += self._stream.finalize()
        if self._is_running or any(result.words for result in self._held):
            return self.ended()
        self._held = []
        return self._nothing()

    def ended(self) -> str:
        """The result of the utterances that have ended."""
        held, settings = self._held, self._settings
        self._held, self._is_running, self._has_endpoint = [], False, False
        transcription = Transcription(Request(nbest=settings.alternatives), GRAPH_SCALE)
        for result in held:
            transcription.add(result)
        return result_json(
            transcription.transcript(), settings.speaker(held), has_words=self._wants_times(settings.words)
        )

    def drop(self) -> None:
        """Forget the words since the last result."""
        self._stream.reset()
        self._held, self._is_running, self._has_endpoint = [], False, False

    def set_grammar(self, request: Request) -> None:
        """Hear the request's grammar from now on. The words so far are kept for the next result."""
        if (result := self._steps.set_graph(self._system.live.decoder.graphs.hearing(request))).words:
            self._held.append(result)
            self._is_running = True

    def set_endpoints(self, options: Mapping[str, object]) -> None:
        """End utterances by the model's rules with these changes."""
        self._steps.set_endpoints(options)

    def _wants_times(self, is_asked: bool) -> bool:
        if is_asked and not self._system.has_word_times:
            raise InputError("the model's graph has no word_boundary.int, so its words have no times")
        return is_asked

    def _nothing(self) -> str:
        return nothing_heard(has_alternatives=bool(self._settings.alternatives))
