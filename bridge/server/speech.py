"""The calls that turn audio into words, for the served models that have a graph."""

import itertools
import math
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from typing import Any, cast

import grpc

from bridge.audio.decoding import Block
from bridge.audio.files import AudioFile
from bridge.audio.packets import PAUSE_SECONDS, Pause
from bridge.errors import InputError
from bridge.model.cores import core_share
from bridge.read_ahead import ReadAhead
from bridge.recognition.live_steps import StepListener
from bridge.recognition.stream import POLICIES, Stream
from bridge.recognition.transcription import live_updates, transcribe_blocks
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.transcripts import encode_transcript
from bridge.rpc.transport import MAX_UTTERANCE_BYTES
from bridge.server.admission import Watchdog
from bridge.server.live_load import LiveLoad
from bridge.server.registry import Lease, Registry
from bridge.transcripts.phrase_lists import listed_phrases
from bridge.transcripts.request import Request

# A second of a stream tells what speech costs if at least this much of it was speech.
_MOSTLY_SPEECH = 0.5
_READ_AHEAD_BYTES = 1 << 16


class Speech:
    """Shares a server's cores among files and live streams."""

    def __init__(self, registry: Registry, most_streams: int) -> None:
        self._registry, self._engine = registry, registry.engine
        self.load = LiveLoad(min(self._engine.threads, core_share()), most_streams)
        # Files take turns here a few seconds of audio at a time, so a short one does not wait for a long one.
        self._file_turns = ThreadPoolExecutor(self._engine.threads, "file")

    def recognize(
        self,
        lease: Lease,
        first: pb.RecognizeRequest,
        more: Iterator[pb.RecognizeRequest],
        context: grpc.ServicerContext,
    ) -> pb.RecognizeResponse:
        """The words of a file. It is kept in a file with no name, so that its size costs no memory."""
        name = lease.info.name
        if not (system := lease.served.system):
            raise InputError(f"{name}: {lease.served.refusal}")
        if not system.has_word_times:
            raise InputError(f"the graph of {name} has no word_boundary.int, so its words would have no times")
        request = Request(listed_phrases(first.phrases or None), first.nbest, split_channels=first.split_channels)
        limit = self._engine.longest_recording

        def blocks(audio: AudioFile) -> Generator[Block, None, None]:
            for block in audio.blocks():
                if not context.is_active():
                    raise CancelledError
                if audio.least_seconds > limit:
                    raise InputError(f"it lasts over {limit:g} s: expected at most that (see --max-seconds)")
                self._registry.count(name, audio_seconds=len(block.samples) / block.rate)
                yield block

        def in_turn(step: Callable[[], Any]) -> Any:
            return self._file_turns.submit(step).result()

        with tempfile.TemporaryFile() as file:
            for part in itertools.chain([first], more):
                if file.tell() + len(part.audio) > MAX_UTTERANCE_BYTES:
                    raise InputError(f"expected a file of at most {MAX_UTTERANCE_BYTES} bytes")
                file.write(part.audio)
            with closing(blocks(AudioFile(file, first.headerless))) as audio:
                transcripts = transcribe_blocks(system, audio, request, in_turn)
        return pb.RecognizeResponse(transcripts=map(encode_transcript, transcripts), model=lease.info)

    def recognize_live(
        self, lease: Lease, config: pb.LiveConfig, packets: Iterator[bytes], watchdog: Watchdog
    ) -> Iterator[pb.LiveResponse]:
        """One stream's responses. `watchdog` is fed for as long as they are read."""
        served, rate = lease.served, config.sample_rate
        if not (served.system and served.is_live):
            raise InputError(f"{lease.info.name}: {served.refusal}")
        request = Request(listed_phrases(config.phrases or None), config.nbest, endpoint=config.endpoint)
        with (
            self.load.admit(served.speech_cost),
            Stream(served.system, rate, request, POLICIES["live"]) as stream,
            closing(ReadAhead(packets, len, _READ_AHEAD_BYTES)) as arriving,
        ):
            steps, settled = cast(StepListener, stream.listener), 0.0
            counted, spoken, spent = 0.0, 0.0, time.thread_time()
            for update in live_updates(stream, _with_pauses(arriving), rate, request):
                if update or not math.isclose(settled, steps.settled_seconds):
                    settled = steps.settled_seconds
                    yield pb.LiveResponse(
                        transcript=encode_transcript(update) if update else None, settled_seconds=settled
                    )
                watchdog.feed()
                if (seconds := stream.seconds - counted) >= 1:
                    self._registry.count(lease.info.name, audio_seconds=seconds)
                    now = time.thread_time() + steps.profile.inference_seconds
                    # A list of phrases is cheaper to search than what the next caller may ask for.
                    if steps.speech_seconds - spoken > _MOSTLY_SPEECH * seconds and not request.phrases:
                        served.speech_cost.count(seconds, now - spent)
                    counted, spoken, spent = stream.seconds, steps.speech_seconds, now
            self._registry.count(lease.info.name, audio_seconds=stream.seconds - counted)


def _with_pauses(arriving: ReadAhead[bytes]) -> Iterator[bytes | Pause]:
    """A caller's packets, and a pause each time that none has come for a while."""
    while True:
        if not arriving.wait(PAUSE_SECONDS):
            yield Pause.PAUSE
        elif (packet := arriving.oldest()) is None:
            return
        else:
            arriving.drop_oldest()
            yield packet
