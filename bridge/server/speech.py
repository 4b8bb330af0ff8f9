"""Turns callers' audio into words, whatever protocol brought it, and shares the server's cores among them."""

import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import IO, Any, TypeVar, cast

from bridge.audio.decoding import Block
from bridge.audio.files import AudioFile
from bridge.errors import InputError
from bridge.model.cores import core_share
from bridge.recognition.live_steps import StepListener
from bridge.recognition.stream import POLICIES, Stream
from bridge.recognition.transcription import transcribe_blocks
from bridge.rpc.transport import MAX_UTTERANCE_BYTES
from bridge.server.live_load import LiveLoad
from bridge.server.registry import Lease, Registry
from bridge.server.stepper import Stepper
from bridge.server.workers.team import Team
from bridge.system.system import System
from bridge.transcripts.request import Request
from bridge.transcripts.transcript import Transcript

T = TypeVar("T")

# A second of a stream tells what speech costs if at least this much of it was speech.
_MOSTLY_SPEECH = 0.5


def add_to_upload(file: IO[bytes], part: bytes) -> None:
    """Write more of a caller's recording to a file with no name, where its size costs no memory."""
    if file.tell() + len(part) > MAX_UTTERANCE_BYTES:
        raise InputError(f"expected a file of at most {MAX_UTTERANCE_BYTES} bytes")
    file.write(part)


def system_for_files(lease: Lease) -> System:
    """The leased model's system. One that cannot give timed words is refused."""
    if not (system := lease.served.system):
        raise InputError(f"{lease.info.name}: {lease.served.refusal}")
    if not system.has_word_times:
        raise InputError(f"the graph of {lease.info.name} has no word_boundary.int, so its words would have no times")
    return system


class Speech:
    """The recognisers of a server's models."""

    def __init__(self, registry: Registry, most_streams: int, team: Team | None) -> None:
        self.registry, self._engine = registry, registry.engine
        self.load = LiveLoad(min(team.cores if team else self._engine.threads, core_share()), most_streams, team)
        self.stepper = Stepper(self._engine.threads, lambda: self.load.streams)
        # Files take turns here a few seconds of audio at a time, so a short one does not wait for a long one.
        self._file_turns = ThreadPoolExecutor(self._engine.threads, "file")

    def recognize(
        self, lease: Lease, request: Request, file: IO[bytes], is_active: Callable[[], bool]
    ) -> tuple[list[Transcript], float]:
        """The transcripts of a whole file, and its seconds."""
        system, limit, total = system_for_files(lease), self._engine.longest_recording, 0.0

        def blocks(audio: AudioFile) -> Generator[Block, None, None]:
            nonlocal total
            for block in audio.blocks():
                if not is_active():
                    raise CancelledError
                if audio.least_seconds > limit:
                    raise InputError(f"it lasts over {limit:g} s: expected at most that (see --max-seconds)")
                self.registry.count(lease.info.name, audio_seconds=(seconds := len(block.samples) / block.rate))
                total += seconds
                yield block

        def in_turn(step: Callable[[], Any]) -> Any:
            return self._file_turns.submit(step).result()

        with closing(blocks(AudioFile(file, request.headerless))) as audio:
            return transcribe_blocks(system, audio, request, in_turn), total


class LiveCall(ExitStack):
    """A caller's live stream, with its place among those that the server keeps up with, until it is closed."""

    def __init__(self, speech: Speech, lease: Lease, rate: int, request: Request) -> None:
        """Open a stream, or refuse it if the server is full."""
        super().__init__()
        if not lease.served.is_live:
            raise InputError(f"{lease.info.name}: {lease.served.refusal}")
        self.system, self._speech, self._lease, self._rate = system_for_files(lease), speech, lease, rate
        # A list of phrases is cheaper to search than what the next caller may ask for.
        self._is_typical = not (request.phrases or request.grammar)
        self._counted = self._spoken = self._spent = self._inferred = 0.0
        with ExitStack() as stack:
            self._place = stack.enter_context(ExitStack())
            self._place.enter_context(speech.load.admit(lease.served.speech_cost))
            self._is_resting = False
            self.stream = stack.enter_context(Stream(self.system, rate, request, POLICIES["live"]))
            self.steps = cast(StepListener, self.stream.listener)
            stack.callback(self._count)
            self.push(stack.pop_all())

    def rest(self) -> None:
        """Give up the place while the caller sends nothing, unless the server has a fixed number of them.

        It is taken back, full or not, when the caller goes on.
        """
        if self.stream.seconds and not self._speech.load.most_streams:
            self._place.close()
            self._is_resting = True

    @property
    def lacking_bytes(self) -> float:
        """Fewer bytes of audio than this give the stream nothing to work on."""
        return (self.steps.next_step_seconds - self.stream.seconds) * 2 * self._rate - 1

    def submit(self, steps: Iterator[T | None], *, is_urgent: bool = False) -> Future[list[T]]:
        """Have the server's threads go through some work on the stream, as `Stepper.submit` does."""
        return self._speech.stepper.submit(self.counted(steps), is_urgent=is_urgent)

    def run(self, steps: Iterator[T | None], *, is_urgent: bool) -> list[T]:
        """Like `submit`, for a caller with a thread of its own. That does the work, unless there is company for it."""
        if self._speech.stepper.is_crowded:
            return self.submit(steps, is_urgent=is_urgent).result()
        return [item for item in self.counted(steps) if item is not None]

    def counted(self, steps: Iterator[T]) -> Iterator[T]:
        """Iterate over some work on the stream, and count its processor time toward what the model's speech costs."""
        if self._is_resting:
            self._place.enter_context(self._speech.load.admit(self._lease.served.speech_cost, is_back=True))
            self._is_resting = False
        start = time.thread_time()
        for item in steps:
            self._spent += time.thread_time() - start
            yield item
            start = time.thread_time()
        self._spent += time.thread_time() - start
        if self.stream.seconds - self._counted >= 1:
            self._count()

    def _count(self) -> None:
        seconds, steps = self.stream.seconds - self._counted, self.steps
        self._speech.registry.count(self._lease.info.name, audio_seconds=seconds)
        if seconds >= 1 and self._is_typical and steps.speech_seconds - self._spoken > _MOSTLY_SPEECH * seconds:
            self._lease.served.speech_cost.count(seconds, self._spent + steps.seconds_elsewhere - self._inferred)
        self._counted, self._spoken = self.stream.seconds, steps.speech_seconds
        self._spent, self._inferred = 0.0, steps.seconds_elsewhere
