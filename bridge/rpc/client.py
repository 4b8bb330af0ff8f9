"""The Python client. It imports neither onnx nor onnxruntime."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import grpc
import numpy as np
from numpy.typing import ArrayLike

from bridge.engine.request import Matrix, Options, Results, Utterance
from bridge.errors import InputError, ServerError, UnknownModelError
from bridge.model.experiment import model_files
from bridge.model.source import ModelSource, open_source
from bridge.rpc import codec
from bridge.rpc.address import ENVIRONMENT_VARIABLE, default_address, parse_address
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import BridgeStub
from bridge.rpc.transport import CLIENT_OPTIONS, from_rpc_error

_ANSWER_SECONDS = 30


class Client:
    """A connection to a server. Threads may share it."""

    def __init__(self, address: str | None = None) -> None:
        """`address` defaults to $KALDI_BRIDGE_SERVER, then to where `serve` listens by default."""
        address = address or os.environ.get(ENVIRONMENT_VARIABLE)
        self.address = parse_address(address) if address else default_address()
        self._channel = grpc.insecure_channel(self.address.target, CLIENT_OPTIONS)
        self.stub = BridgeStub(self._channel)

    def status(self, wait: float = 0) -> pb.StatusResponse:
        """The server's models, device and load, waiting up to `wait` seconds for it to come up."""
        try:
            return self.stub.Status(
                pb.StatusRequest(), timeout=wait or _ANSWER_SECONDS, wait_for_ready=wait > 0
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                waited = wait or _ANSWER_SECONDS
                raise ServerError(f"the server at {self.address} did not answer in {waited:g} s") from None
            raise from_rpc_error(error, self.address) from None

    def model(
        self, path: str | Path | None = None, feature_transform: str | Path | None = None
    ) -> "RemoteModel":
        """The served model with the same content as a file or experiment folder; by default, the only one."""
        if path is not None:
            transform = None if feature_transform is None else Path(feature_transform)
            with open_source(*model_files(Path(path), transform)) as source:
                return self.find(source)
        held = self.status().models
        if len(held) != 1:
            raise UnknownModelError(f"the server at {self.address} holds {len(held)} models: name one")
        return RemoteModel(self, held[0])

    def find(self, source: ModelSource) -> "RemoteModel":
        """The served model with exactly the weights of `source`."""
        held = self.status().models
        for model in held:
            if model.id == source.model_id:
                return RemoteModel(self, model)
        is_near = any(model.id.startswith(source.network_digest) for model in held)
        raise UnknownModelError(
            f"the server at {self.address} does not hold {source.name}"
            + (" (it has that network, but not with the same feature transform)" if is_near else "")
            + f"; it holds {', '.join(model.name for model in held)}"
        )

    def close(self) -> None:
        """End any calls in progress."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class RemoteModel:
    """A `Forwarder` on a server."""

    def __init__(self, client: Client, info: pb.Model) -> None:
        self._client = client
        self.info = info

    def compute(self, features: ArrayLike, options: Options | None = None) -> Matrix:
        """The [T, P] output for [T, D] `features`."""
        ((_, output),) = self.forward([Utterance("input", np.asarray(features, np.float32))], options)
        return output

    def forward(self, utterances: Iterable[Utterance], options: Options | None = None) -> Results:
        """Each utterance's key and output, in order. `utterances` is drawn on another thread."""
        failures: list[Exception] = []
        sent = received = 0

        def requests() -> Iterator[pb.StreamRequest]:
            nonlocal sent
            # gRPC would log an exception from here and cancel the call; it is raised in its turn instead.
            try:
                yield pb.StreamRequest(setup=codec.encode_setup(self.info.id, options or Options()))
                for utterance in utterances:
                    if utterance.features.ndim != 2:
                        shape = utterance.features.shape
                        raise InputError(f"utterance {utterance.key}: expected [T, D] features, got {shape}")
                    sent += 1
                    for block in codec.encode_blocks(utterance.key, utterance.features):
                        yield pb.StreamRequest(block=block)
            except Exception as error:
                failures.append(error)

        responses = self._client.stub.ForwardStream(requests())
        try:
            for result in codec.decode_blocks((response.block for response in responses), math.inf):
                received += 1
                yield result
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._client.address) from None
        finally:
            responses.cancel()
        if failures:
            raise failures[0]
        if received != sent:
            raise ServerError(
                f"the server at {self._client.address} answered {received} of {sent} utterances"
            )
