"""The calls of the service, on models in this process."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager

import grpc

from bridge import __version__
from bridge.engine.local import Engine, LocalModel
from bridge.engine.request import Results, Utterance
from bridge.errors import BridgeError, InputError, UnknownModelError
from bridge.rpc import codec
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import BridgeServicer
from bridge.rpc.transport import MAX_MESSAGE_BYTES, MAX_UTTERANCE_BYTES, printable, status_code


class Service(BridgeServicer):
    """Takes arrays and model ids, never file names."""

    def __init__(self, engine: Engine, models: Sequence[LocalModel]) -> None:
        self._engine = engine
        self._models = {model.model_id: model for model in models}
        self._lock = threading.Lock()
        self._open_calls = self._utterances = self._frames = 0

    def Status(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.StatusResponse:
        load = self._engine.scheduler.load
        return pb.StatusResponse(
            version=__version__,
            device=str(self._engine.device),
            threads=self._engine.threads,
            models=[_describe(model) for model in self._models.values()],
            open_calls=self._open_calls,
            waiting_frames=load.waiting_frames,
            utterances=self._utterances,
            frames=self._frames,
            batches=load.batches,
            pieces=load.pieces,
        )

    def Forward(self, request: pb.ForwardRequest, context: grpc.ServicerContext) -> pb.ForwardResponse:
        with self._call(context):
            utterance = Utterance("input", codec.decode_matrix(request.features))
            output_dim = self._find(request.setup.model_id).description.output_dim
            if len(utterance.features) * output_dim * 4 > MAX_MESSAGE_BYTES:
                raise InputError(f"the reply would be over {MAX_MESSAGE_BYTES} bytes: use ForwardStream")
            ((_, output),) = self._forward(request.setup, [utterance])
            return pb.ForwardResponse(output=codec.encode_matrix(output))

    def ForwardStream(
        self, requests: Iterator[pb.StreamRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StreamResponse]:
        with self._call(context):
            first = next(requests, None)
            if first is None or not first.HasField("setup"):
                raise InputError("expected a setup as the first message")
            matrices = codec.decode_blocks(map(_block, requests), MAX_UTTERANCE_BYTES)
            with closing(self._forward(first.setup, (Utterance(*pair) for pair in matrices))) as results:
                for key, output in results:
                    for block in codec.encode_blocks(key, output):
                        yield pb.StreamResponse(block=block)

    def _forward(self, setup: pb.Setup, utterances: Iterable[Utterance]) -> Results:
        with closing(self._find(setup.model_id).forward(utterances, codec.decode_options(setup))) as results:
            for key, output in results:
                with self._lock:
                    self._utterances += 1
                    self._frames += len(output)
                yield key, output

    def _find(self, model_id: str) -> LocalModel:
        if not model_id and len(self._models) == 1:
            return next(iter(self._models.values()))
        if model_id not in self._models:
            raise UnknownModelError(f"no model has the id {model_id[:200]!r}: Status lists the ids")
        return self._models[model_id]

    @contextmanager
    def _call(self, context: grpc.ServicerContext) -> Iterator[None]:
        with self._lock:
            self._open_calls += 1
        try:
            yield
        except BridgeError as error:
            context.abort(status_code(error), printable(str(error))[:2000])
        except (CancelledError, grpc.RpcError):
            context.abort(grpc.StatusCode.UNAVAILABLE, "the call was cut off")
        finally:
            with self._lock:
                self._open_calls -= 1


def _block(request: pb.StreamRequest) -> pb.Block:
    if not request.HasField("block"):
        raise InputError("expected a block in every message after the first")
    return request.block


def _describe(model: LocalModel) -> pb.Model:
    return pb.Model(
        id=model.model_id,
        name=printable(model.name),
        input_dim=model.description.input_dim,
        output_dim=model.description.output_dim,
    )
