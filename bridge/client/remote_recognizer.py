"""Speech recognition on a server. If the server dies, what it had not answered goes to another."""

import io
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import IO

import grpc
import numpy as np
from numpy.typing import ArrayLike

from bridge.audio.headerless import headerless_kind
from bridge.audio.packets import Packet, Pause, as_pcm
from bridge.audio.samples import as_channels, as_float, check_rate
from bridge.audio.wav import wav_bytes
from bridge.client.job import Job
from bridge.client.remote_model import RemoteModel
from bridge.errors import BridgeError, InputError, ServerError, error_context
from bridge.files import open_seekable
from bridge.read_ahead import ReadAhead
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.transcripts import decode_transcript
from bridge.rpc.transport import BLOCK_BYTES, from_rpc_error
from bridge.transcripts.phrase_lists import listed_phrases
from bridge.transcripts.request import Request, check_text
from bridge.transcripts.transcript import Transcript
from bridge.transcripts.vocabulary import Lines, check_terms

# More than a server's longest utterance, which must be kept until its final result has come.
_BACKLOG_SECONDS = 150


class RemoteRecognizer:
    """A served model with a graph. It has the methods of `Recognizer`, and threads may share it."""

    def __init__(self, model: RemoteModel, *, is_one_job: bool = False) -> None:
        """Recognise with a served `model`. With `is_one_job`, every recording must get the same weights and graph."""
        self._model, self._is_one_job = model, is_one_job
        self._first_answer: dict[str, str] = {}

    def transcribe(
        self,
        audio: str | PathLike[str] | ArrayLike,
        sample_rate: int | None = None,
        *,
        phrases: Iterable[str] | None = None,
        vocabulary: Lines | None = None,
        nbest: int = 0,
    ) -> Transcript:
        """The words of a file, or of an array at `sample_rate`. Channels are mixed."""
        return self._whole(
            audio, sample_rate, Request(listed_phrases(phrases), nbest, vocabulary=check_terms(vocabulary))
        )

    def align(
        self,
        audio: str | PathLike[str] | ArrayLike,
        text: str,
        sample_rate: int | None = None,
        *,
        vocabulary: Lines | None = None,
    ) -> Transcript:
        """Give times to the known `text` of a file or an array. The result's `alignment` has each of its words."""
        return self._whole(audio, sample_rate, Request(vocabulary=check_terms(vocabulary), text=check_text(text)))

    def _whole(self, audio: str | PathLike[str] | ArrayLike, sample_rate: int | None, request: Request) -> Transcript:
        if isinstance(audio, str | PathLike):
            with error_context(str(audio)):
                return self.transcribe_file(Path(audio), request)[0]
        if not sample_rate:
            raise InputError("expected the sample_rate of an array")
        check_rate(sample_rate)
        samples = as_channels(audio)
        file = io.BytesIO(wav_bytes(samples if samples.dtype == np.int16 else as_float(samples), int(sample_rate)))
        return self._upload(file, request)[0]

    def identify(self) -> str:
        """Text that changes whenever the served system does."""
        return self._model.info.system_id

    def transcribe_file(self, path: Path, request: Request) -> list[Transcript]:
        """A transcript of a file's mixed channels, or one of each."""
        with open_seekable(path) as file:
            return self._upload(file, replace(request, headerless=request.headerless or headerless_kind(path)))

    def _upload(self, file: IO[bytes], request: Request) -> list[Transcript]:
        job, size, reading = self._model.start_job(for_words=True), file.seek(0, io.SEEK_END), threading.Lock()

        def parts() -> Iterator[pb.RecognizeRequest]:
            yield pb.RecognizeRequest(
                model_name=job.key.name,
                model_id=job.key.id,
                graph_id=job.key.graph_id,
                split_channels=request.split_channels,
                headerless=request.headerless,
                phrases=request.phrases,
                nbest=request.nbest,
                vocabulary=map(str, request.vocabulary),
                text=" ".join(request.text),
            )
            for start in range(0, size, BLOCK_BYTES):
                with reading:  # a failed call's thread may still be here
                    file.seek(start)
                    data = file.read(BLOCK_BYTES)
                yield pb.RecognizeRequest(audio=data)

        while True:
            server = job.server
            try:
                response = server.next_stub().RecognizeParts(parts(), metadata=server.metadata)
                job.note_answer(response.model)
                content = f"{job.key.id} {job.key.graph_id}"
                if self._is_one_job and self._first_answer.setdefault("content", content) != content:
                    raise BridgeError(f"the content of {job.info.name} changed on the server during this job")
                return [decode_transcript(transcript) for transcript in response.transcripts]
            except grpc.RpcError as failure:
                if not isinstance(error := from_rpc_error(failure, server.address), ServerError):
                    raise error from None
                job.recover(error, "the recording")

    def stream(
        self,
        packets: Iterable[Packet],
        sample_rate: int,
        endpoint: Mapping[str, object] | None = None,
        *,
        phrases: Iterable[str] | None = None,
        vocabulary: Lines | None = None,
        nbest: int = 0,
    ) -> Iterator[Transcript]:
        """Partial results as `packets` arrive, and a final one for each utterance that has words.

        A packet is an array, or bytes of 16-bit mono samples; they are read on another thread. `endpoint` changes
        Kaldi's rules, by their option names.
        """
        request = Request(listed_phrases(phrases), nbest, endpoint=endpoint or {}, vocabulary=check_terms(vocabulary))
        yield from self.transcribe_live(packets, sample_rate, request)

    def transcribe_live(
        self, packets: Iterable[Packet | Pause], sample_rate: int, request: Request
    ) -> Iterator[Transcript]:
        """Like `stream`, with its options as a request."""
        if not 0 < sample_rate < 2**32:
            raise InputError(f"expected a sample rate in Hz, found {sample_rate}")
        options = {name: str(value) for name, value in request.endpoint.items()}
        config = pb.LiveConfig(sample_rate=sample_rate, endpoint=options, phrases=request.phrases, nbest=request.nbest)
        config.vocabulary.extend(map(str, request.vocabulary))
        job = self._model.start_job(for_words=True)
        settled = dropped = 0  # in bytes
        pcm = (data for data in as_pcm(packets, sample_rate) if isinstance(data, bytes))  # the server notices a pause
        with closing(ReadAhead(pcm, len, 2 * sample_rate * _BACKLOG_SECONDS)) as backlog:
            while True:
                start = settled
                try:
                    for response in self._call(job, config, _without_first(backlog.replay(), settled - dropped)):
                        if (now := start + 2 * round(response.settled_seconds * sample_rate)) > settled:
                            settled, job.failures = now, 0
                        if response.HasField("transcript"):
                            yield decode_transcript(response.transcript, start / 2 / sample_rate)
                        while dropped < settled and (oldest := backlog.oldest()) and dropped + len(oldest) <= settled:
                            dropped += len(oldest)
                            backlog.drop_oldest()
                    while backlog.oldest() is not None:  # which raises what reading the packets did
                        backlog.drop_oldest()
                    return
                except ServerError as error:
                    with error_context(f"the audio from {settled / 2 / sample_rate:.2f} s on is not recognised"):
                        job.recover(error, "the unfinished utterance")

    def _call(self, job: Job, config: pb.LiveConfig, packets: Iterator[bytes]) -> Iterator[pb.LiveResponse]:
        server, config.model_name, config.model_id = job.server, job.key.name, job.key.id
        config.graph_id = job.key.graph_id
        requests = itertools.chain([pb.LiveRequest(config=config)], (pb.LiveRequest(audio=data) for data in packets))
        responses = server.next_stub().RecognizeStream(requests, metadata=server.metadata)
        try:
            for response in responses:
                job.note_answer(response.model)
                yield response
        except grpc.RpcError as error:
            raise from_rpc_error(error, server.address) from None
        finally:
            responses.cancel()


def _without_first(packets: Iterator[bytes], size: int) -> Iterator[bytes]:
    for packet in packets:
        yield packet[size:]
        size = max(size - len(packet), 0)
