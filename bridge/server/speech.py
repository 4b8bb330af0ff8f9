"""The calls that turn audio into words, for the served models that have a graph."""

import itertools
import logging
import math
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing

import grpc
import numpy as np

from bridge.asr.discovery import DecodeOverrides
from bridge.asr.live import LiveStream, LiveSystem, live_results
from bridge.asr.transcriber import Transcriber, transcribe_audio
from bridge.engine.engine import Engine
from bridge.engine.local_model import LocalModel
from bridge.errors import BridgeError, InputError
from bridge.model.folder import ModelFolder
from bridge.model.source import ModelSource
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.transcripts import encode_transcript
from bridge.rpc.transport import MAX_UTTERANCE_BYTES
from bridge.server.admission import Watchdog
from bridge.server.live_load import LiveLoad

log = logging.getLogger(__name__)

_WARM_UP_SECONDS = 3


class Speech(ExitStack):
    """A server's recognisers, which last as long as this context."""

    def __init__(
        self,
        engine: Engine,
        folders: Mapping[ModelSource, ModelFolder] | None = None,
        overrides: DecodeOverrides | None = None,
        most_streams: int = 0,
    ) -> None:
        super().__init__()
        self._engine, self._folders, self._overrides = engine, folders or {}, overrides or DecodeOverrides()
        self.load = LiveLoad(engine.threads, most_streams)
        self.files: dict[LocalModel, Transcriber] = {}
        self.live: dict[LocalModel, LiveSystem] = {}
        self._file_turns = threading.Semaphore(engine.threads)
        self._refusals: dict[LocalModel, str] = {}

    def add(self, models: Sequence[LocalModel]) -> None:
        """Load what each model's folder allows. One that cannot recognise still gives scores, unless given a graph."""
        copies = Counter(model.model_id for model in models)
        for model in models:
            folder = self._folders.get(model.source)
            if not (folder and (self._overrides.graph or folder.graph or model.description.tokens or folder.tokens)):
                continue
            try:
                if copies[model.model_id] > 1:
                    raise InputError("its network is served from two folders, so which graph is meant is unknown")
                self._add(model, folder)
            except BridgeError as error:
                if self._overrides.graph and model not in self.files:
                    raise
                self._refusals[model] = str(error)
                log.info("Serving no %s: %s", "live streams" if model in self.files else "recognition", error)

    def _add(self, model: LocalModel, folder: ModelFolder) -> None:
        self.files[model] = Transcriber(folder, model.source, self._overrides, self, lambda _: model)
        system = LiveSystem(self.files[model])
        # The first run loads the compiled code, so that no caller waits for it. The second shows what audio costs.
        noise = np.random.default_rng(0).normal(0, 1000, _WARM_UP_SECONDS * system.input.rate).astype("<i2").tobytes()
        for _ in range(2):
            start = time.process_time()
            list(live_results(system, [noise], system.input.rate, {}))
        self.load.count_cost(_WARM_UP_SECONDS, time.process_time() - start)
        self.live[model] = system

    def _refusal(self, model: LocalModel) -> InputError:
        return InputError(self._refusals.get(model, f"{model.name} is served without a graph, so it gives only scores"))

    def recognize(
        self,
        model: LocalModel,
        first: pb.RecognizeRequest,
        more: Iterator[pb.RecognizeRequest],
        context: grpc.ServicerContext,
    ) -> pb.RecognizeResponse:
        """The words of a file. It is kept in a file with no name, so that its size costs no memory."""
        if model not in self.files:
            raise self._refusal(model)
        if not self.files[model].has_word_times:
            raise InputError(f"the graph of {model.name} has no word_boundary.int, so its words would have no times")
        done, limit = 0.0, self._engine.longest_recording

        def advance(share: float, seconds: float) -> None:
            nonlocal done
            if not context.is_active():
                raise CancelledError
            if (done := done + seconds) > limit:
                raise InputError(f"it lasts over {limit:g} s: expected at most that (see --max-seconds)")
            self.load.count_audio(seconds)

        with tempfile.TemporaryFile() as file:
            for part in itertools.chain([first], more):
                if file.tell() + len(part.audio) > MAX_UTTERANCE_BYTES:
                    raise InputError(f"expected a file of at most {MAX_UTTERANCE_BYTES} bytes")
                file.write(part.audio)
            file.seek(0)
            with self._file_turns:
                transcripts = transcribe_audio(self.files[model], file, first.split_channels, advance)
        return pb.RecognizeResponse(transcripts=map(encode_transcript, transcripts))

    def recognize_live(
        self, model: LocalModel, config: pb.LiveConfig, packets: Iterator[bytes], watchdog: Watchdog
    ) -> Iterator[pb.LiveResponse]:
        """One stream's responses. `watchdog` is fed whenever it moves."""
        if model not in self.live:
            raise self._refusal(model)
        with self.load.admit(), closing(LiveStream(self.live[model], config.sample_rate, config.endpoint)) as stream:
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
                    self.load.count_audio(seconds)
                    now = time.thread_time() + stream.profile.inference_seconds
                    self.load.count_cost(seconds, now - spent)
                    counted, spent = stream.seconds, now
