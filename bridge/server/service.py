"""The calls of the service, on models in this process."""

import itertools
import logging
import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar

import grpc

from bridge import __version__
from bridge.audio.packets import PAUSE_SECONDS, Pause, as_pcm
from bridge.engine.local_model import LocalModel
from bridge.engine.pieces import duration_frames
from bridge.errors import InputError, error_context
from bridge.forward.profile import Profile
from bridge.forward.request import OutputStream, Utterance
from bridge.kaldi.text import to_text
from bridge.read_ahead import ReadAhead
from bridge.recognition.transcription import LiveTranscripts
from bridge.rpc import codec, shared_memory
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import BridgeServicer
from bridge.rpc.model_key import ModelKey
from bridge.rpc.transcripts import decode_file_request, decode_live_request, encode_transcript
from bridge.rpc.transport import MAX_MESSAGE_BYTES
from bridge.server.admission import SHARED_BYTES, STALL_SECONDS, FeatureMemory, Watchdog, without_stalls
from bridge.server.calls import Calls, FailedCallError, peer_of
from bridge.server.registry import Lease, Registry
from bridge.server.speech import LiveCall, Speech, add_to_upload, system_for_files
from bridge.server.workers.team import Team

log = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 1 << 16
# A step's packets come within this time. A pause is noticed up to that much late.
_GATHERING_SECONDS = 0.5

Request = TypeVar("Request", pb.StreamRequest, pb.LiveRequest)


class Service(BridgeServicer):
    """The gRPC service. It takes arrays and the names or ids of models, never file names."""

    def __init__(self, registry: Registry, log_level: int, most_live_streams: int, team: Team | None = None) -> None:
        """Answer calls for a registry's models, alone or as one of a `team`. Log each stream's end at `log_level`."""
        self.registry, self._engine, self._log_level = registry, registry.engine, log_level
        self.speech, self.calls = Speech(registry, most_live_streams, team), Calls()
        self._team, self._memory = team, FeatureMemory(SHARED_BYTES // (team.size if team else 1))
        self._started = time.monotonic()

    def status(self) -> pb.StatusResponse:
        """The models, the device and the load of the whole server."""
        return self._team.status() if self._team else self.own_status()

    def own_status(self) -> pb.StatusResponse:
        """The status of this process alone."""
        engine, models = self._engine, self.registry.describe()
        devices = [
            pb.Device(
                name=str(device), batches=lane.batches, batch_frames=int(lane.budget.frames), failure=lane.failure
            )
            for device, lane in list(engine.scheduler.lanes.items())
        ]
        return pb.StatusResponse(
            version=__version__,
            device=",".join(device.name for device in devices if not device.failure),
            devices=devices,
            threads=engine.threads,
            workers=1,
            models=models,
            uptime_seconds=time.monotonic() - self._started,
            open_streams=self.calls.open,
            waiting_frames=engine.scheduler.waiting_frames,
            utterances=sum(model.usage.utterances for model in models),
            frames=sum(model.usage.frames for model in models),
            errors=self.calls.errors,
            live_streams=self.speech.load.streams,
            audio_seconds=sum(model.usage.audio_seconds for model in models),
            profile=codec.encode_profile(engine.scheduler.totals),
        )

    def Status(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.StatusResponse:
        if failure := self.registry.failure:
            context.abort(grpc.StatusCode.UNAVAILABLE, failure)
        return self.status()

    def Forward(self, request: pb.ForwardRequest, context: grpc.ServicerContext) -> pb.ForwardResponse:
        with (
            self._call(context),
            self._memory.utterance(context.is_active) as hold,
            self.registry.lease(_key(request.setup)) as lease,
        ):
            hold(request.ByteSize())
            features, ivectors = codec.decode_matrix(request.features), codec.decode_ivectors(request)
            utterance = Utterance("input", features, ivectors, request.sample_rate)
            response = pb.ForwardResponse(model=lease.info)
            with closing(self._stream(lease, request.setup, [utterance], Profile())) as outputs:
                for output in outputs:
                    if 4 * output.shape[0] * output.shape[1] > MAX_MESSAGE_BYTES:
                        raise InputError(f"the reply would be over {MAX_MESSAGE_BYTES} bytes: use ForwardStream")
                    response.output.CopyFrom(codec.encode_matrix(output.whole()))
            return response

    def ForwardStream(
        self, requests: Iterator[pb.StreamRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StreamResponse]:
        with self._call(context), ExitStack() as stack:
            setup = _next(requests, "setup").setup
            sender = None
            if setup.wants_shared_memory:
                with suppress(OSError):  # out of descriptors, say: plain messages still work
                    sender = stack.enter_context(shared_memory.Sender(context.is_active))
                yield pb.StreamResponse(shared_memory=sender.offer if sender else pb.SharedMemory())
                sender = sender if _next(requests, "uses_shared_memory").uses_shared_memory else None
            lease = stack.enter_context(self.registry.lease(_key(setup)))
            profile, count, utterances = Profile(), 0, self._receive(lease.served.model, requests, context)
            for output in stack.enter_context(closing(self._stream(lease, setup, utterances, profile))):
                start, count, responses = time.thread_time(), count + 1, codec.encode_output(output, sender)
                yield from codec.introduced(responses, lease.info) if count == 1 else responses
                profile.transfer_seconds += time.thread_time() - start
            if setup.wants_profile:
                yield pb.StreamResponse(profile=codec.encode_profile(profile))
            route = "shared memory" if sender else "gRPC"
            log.log(self._log_level, "Done %d utterances for %s over %s: %s", count, peer_of(context), route, profile)

    def Recognize(self, request: pb.RecognizeRequest, context: grpc.ServicerContext) -> pb.RecognizeResponse:
        return self.RecognizeParts(iter([request]), context)

    def RecognizeParts(
        self, requests: Iterator[pb.RecognizeRequest], context: grpc.ServicerContext
    ) -> pb.RecognizeResponse:
        with self._call(context):
            parts = without_stalls(requests, context.cancel)
            first = next(parts, pb.RecognizeRequest())
            with self.registry.lease(_speech_key(first), for_words=True) as lease, tempfile.TemporaryFile() as file:
                system_for_files(lease)
                request = decode_file_request(first)
                for part in itertools.chain([first], parts):
                    add_to_upload(file, part.audio)
                transcripts, _ = self.speech.recognize(lease, request, file, context.is_active)
                return pb.RecognizeResponse(transcripts=map(encode_transcript, transcripts), model=lease.info)

    def RecognizeStream(
        self, requests: Iterator[pb.LiveRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.LiveResponse]:
        with self._call(context), Watchdog(context.cancel) as watchdog:
            config = _checked(next(requests, pb.LiveRequest()), "config").config
            packets = (_checked(request, "audio").audio for request in requests)
            with self.registry.lease(_speech_key(config), for_words=True) as lease:
                yield from codec.introduced(self._live_responses(lease, config, packets, watchdog), lease.info)

    def _live_responses(
        self, lease: Lease, config: pb.LiveConfig, packets: Iterator[bytes], watchdog: Watchdog
    ) -> Iterator[pb.LiveResponse]:
        """One stream's responses. `watchdog` is fed for as long as they are read."""
        request, rate, settled = decode_live_request(config), config.sample_rate, 0.0

        def responses(pcm: bytes | Pause) -> Iterator[pb.LiveResponse | None]:
            nonlocal settled
            for update in transcripts.hear(pcm):
                if update:
                    settled = call.steps.settled_seconds
                yield pb.LiveResponse(transcript=encode_transcript(update), settled_seconds=settled) if update else None
            if not math.isclose(settled, call.steps.settled_seconds):
                yield pb.LiveResponse(settled_seconds=(settled := call.steps.settled_seconds))

        with (
            LiveCall(self.speech, lease, rate, request) as call,
            closing(ReadAhead(packets, len, _READ_AHEAD_BYTES)) as arriving,
        ):
            transcripts = LiveTranscripts(call.stream, rate, request)
            for pcm in itertools.chain(as_pcm(_with_pauses(arriving, call), rate), [Pause.PAUSE]):
                for response in call.run(responses(pcm), is_urgent=arriving.is_exhausted):
                    yield response
                    watchdog.feed()
                watchdog.feed()

    def _receive(
        self, model: LocalModel, requests: Iterator[pb.StreamRequest], context: grpc.ServicerContext
    ) -> Iterator[Utterance]:
        """A stream's utterances. It may rest between them, but is ended if it stalls inside one."""

        def end_stalled() -> None:
            log.warning("Ending a call from %s: it sent no more of an utterance for %d s", peer, STALL_SECONDS)
            context.cancel()

        def held(block: pb.Block) -> pb.Block:
            hold(block.ByteSize())
            return block

        peer, blocks = peer_of(context), (_checked(request, "block").block for request in requests)
        for first in blocks:
            key = to_text(first.key)
            codec.check_size(key, (first.total_rows, first.rows.cols), None)
            with error_context(f"utterance {key}"):
                self._engine.check_length(model.description, duration_frames(first.total_rows, model.sample_rate), 0)
            with self._memory.utterance(context.is_active) as hold:
                yield codec.decode_utterance(held(first), map(held, without_stalls(blocks, end_stalled)))

    def _stream(self, lease: Lease, setup: pb.Setup, utterances: Iterable[Utterance], profile: Profile) -> OutputStream:
        with closing(lease.served.model.stream(utterances, codec.decode_options(setup), profile)) as outputs:
            for output in outputs:
                yield output
                self.registry.count(lease.info.name, utterances=1, frames=output.shape[0])

    @contextmanager
    def _call(self, context: grpc.ServicerContext) -> Iterator[None]:
        """Count a call, and end it with a status code if it fails."""
        try:
            with self.calls.call(peer_of(context), context.is_active):
                yield
        except FailedCallError as failure:
            context.abort(failure.code, failure.message)


def _with_pauses(arriving: ReadAhead[bytes], call: LiveCall) -> Iterator[bytes | Pause]:
    """A caller's packets, joined until they complete a step, and a pause each time that none has come for a while."""
    while True:
        has_ended = arriving.is_exhausted
        packets = arriving.take(call.lacking_bytes, _GATHERING_SECONDS)
        packets = packets or arriving.take(0, PAUSE_SECONDS - _GATHERING_SECONDS)
        if packets:
            yield b"".join(packets)
        elif has_ended:
            return
        elif not arriving.is_exhausted:
            yield Pause.PAUSE
            call.rest()


def _next(requests: Iterator[pb.StreamRequest], field: str) -> pb.StreamRequest:
    return _checked(next(requests, pb.StreamRequest()), field)


def _speech_key(request: pb.RecognizeRequest | pb.LiveConfig) -> ModelKey:
    return ModelKey(request.model_name, request.model_id, graph_id=request.graph_id)


def _checked(request: Request, field: str) -> Request:
    if (found := request.WhichOneof("content")) != field:
        raise InputError(f"expected a {field} as the next message, found {found or 'nothing'}")
    return request


def _key(setup: pb.Setup) -> ModelKey:
    return ModelKey(setup.model_name, setup.model_id, setup.precision)
