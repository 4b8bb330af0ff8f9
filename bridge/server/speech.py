"""The calls that turn audio into words, for the served models that have a graph."""

import itertools
import math
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing

import grpc

from bridge.asr.live import LiveStream
from bridge.asr.transcriber import transcribe_audio
from bridge.errors import InputError, error_context
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.transcripts import encode_transcript
from bridge.rpc.transport import MAX_UTTERANCE_BYTES
from bridge.server.admission import Watchdog
from bridge.server.live_load import LiveLoad
from bridge.server.registry import Lease, Registry


class Speech:
    """Shares a server's cores among files and live streams."""

    def __init__(self, registry: Registry, most_streams: int) -> None:
        self._registry, self._engine = registry, registry.engine
        self.load = LiveLoad(self._engine.threads, most_streams)
        self._file_turns = threading.Semaphore(self._engine.threads)
        for served in registry.models:
            self.load.count_cost(*served.time_live_trial())

    def recognize(
        self,
        lease: Lease,
        first: pb.RecognizeRequest,
        more: Iterator[pb.RecognizeRequest],
        context: grpc.ServicerContext,
    ) -> pb.RecognizeResponse:
        """The words of a file. It is kept in a file with no name, so that its size costs no memory."""
        name = lease.info.name
        if not (transcriber := lease.served.transcriber):
            raise InputError(f"{name}: {lease.served.refusal}")
        if not transcriber.has_word_times:
            raise InputError(f"the graph of {name} has no word_boundary.int, so its words would have no times")
        with error_context(name):
            transcriber = transcriber.with_phrases(first.phrases or None)
        done, limit = 0.0, self._engine.longest_recording

        def advance(share: float, seconds: float) -> None:
            nonlocal done
            if not context.is_active():
                raise CancelledError
            if (done := done + seconds) > limit:
                raise InputError(f"it lasts over {limit:g} s: expected at most that (see --max-seconds)")
            self._registry.count(name, audio_seconds=seconds)

        with tempfile.TemporaryFile() as file:
            for part in itertools.chain([first], more):
                if file.tell() + len(part.audio) > MAX_UTTERANCE_BYTES:
                    raise InputError(f"expected a file of at most {MAX_UTTERANCE_BYTES} bytes")
                file.write(part.audio)
            file.seek(0)
            with self._file_turns:
                transcripts = transcribe_audio(transcriber, file, first.split_channels, advance)
        return pb.RecognizeResponse(transcripts=map(encode_transcript, transcripts), model=lease.info)

    def recognize_live(
        self, lease: Lease, config: pb.LiveConfig, packets: Iterator[bytes], watchdog: Watchdog
    ) -> Iterator[pb.LiveResponse]:
        """One stream's responses. `watchdog` is fed whenever it moves."""
        if not (system := lease.served.live):
            raise InputError(f"{lease.info.name}: {lease.served.refusal}")
        with error_context(lease.info.name):
            system = system.with_phrases(config.phrases or None)
        with self.load.admit(), closing(LiveStream(system, config.sample_rate, config.endpoint)) as stream:
            second, settled, counted, spent = 2 * config.sample_rate, 0.0, 0.0, time.thread_time()
            parts = (packet[at : at + second] for packet in packets for at in range(0, len(packet), second))
            for part in itertools.chain(parts, [None]):
                for result in stream.finish() if part is None else stream.push(part):
                    settled = stream.settled_seconds
                    yield pb.LiveResponse(transcript=encode_transcript(result), settled_seconds=settled)
                if part is not None and not math.isclose(settled, stream.settled_seconds):
                    yield pb.LiveResponse(settled_seconds=(settled := stream.settled_seconds))
                watchdog.feed()
                if (seconds := stream.seconds - counted) >= 1 or part is None:
                    self._registry.count(lease.info.name, audio_seconds=seconds)
                    now = time.thread_time() + stream.profile.inference_seconds
                    self.load.count_cost(seconds, now - spent)
                    counted, spent = stream.seconds, now
