"""The Python client. It imports neither onnx nor onnxruntime."""

import math
import os
from pathlib import Path
from typing import Self

from bridge.client.balancer import ServerChannel, choose_server
from bridge.client.remote_model import RemoteModel, match_model
from bridge.client.remote_recognizer import RemoteRecognizer
from bridge.errors import InputError, UnknownModelError
from bridge.model.folder import ModelFiles
from bridge.model.source import ModelSource, open_source
from bridge.rpc.address import ENVIRONMENT_VARIABLE, default_address, parse_address
from bridge.rpc.credentials import Credentials
from bridge.rpc.generated import kaldi_bridge_pb2 as pb

WAIT_VARIABLE = "KALDI_BRIDGE_SERVER_WAIT"
DEFAULT_WAIT_SECONDS = 30


class Client:
    """Connections to one or more servers. Threads may share it."""

    def __init__(
        self,
        address: str | None = None,
        *,
        wait: float | None = None,
        token_file: str | Path | None = None,
        tls_ca: str | Path | None = None,
        insecure: bool = False,
        shared_memory: bool = True,
    ) -> None:
        """Connect to the servers at `address`.

        `address` may list several, with commas. What is not given comes from the environment.

        `wait` is how many seconds a server that is starting, or has died, is waited for.
        """
        text = address or os.environ.get(ENVIRONMENT_VARIABLE)
        addresses = [parse_address(part.strip()) for part in text.split(",")] if text else [default_address()]
        self._wait = _default_wait() if wait is None else wait
        self._shared_memory = shared_memory
        credentials = Credentials.find(token_file, tls_ca, insecure)
        self.servers = [ServerChannel(each, credentials) for each in dict.fromkeys(addresses)]

    def model(
        self, path: str | Path | None = None, feature_transform: str | Path | None = None, *, precision: str = ""
    ) -> RemoteModel:
        """The served model with the same content as a file or experiment folder; by default, the only one."""
        if path is not None:
            transform = None if feature_transform is None else Path(feature_transform)
            files = ModelFiles.find(Path(path), transform)
            with open_source(files.network, files.transform) as source:
                model = self.find(source, precision)
            model.info.frame_subsampling_factor = files.subsampling or model.info.frame_subsampling_factor
            return model

        def only(status: pb.StatusResponse) -> pb.Model:
            if len(status.models) != 1:
                raise UnknownModelError(f"holds {len(status.models)} models: name one")
            return match_model(status.models[0].id, status.models[0].name, precision)(status)

        return RemoteModel(
            self.servers, *choose_server(self.servers, only, self._wait), self._wait, self._shared_memory
        )

    def find(self, source: ModelSource, precision: str | None = None) -> RemoteModel:
        """The served model with exactly the weights of `source`; by default, at the server's precision."""
        chosen = choose_server(self.servers, match_model(source.model_id, source.name, precision), self._wait)
        return RemoteModel(self.servers, *chosen, self._wait, self._shared_memory)

    def recognizer(self, path: str | Path | None = None) -> RemoteRecognizer:
        """Speech recognition with the served model that `model` would give."""
        return RemoteRecognizer(self.model(path), self._wait)

    def close(self) -> None:
        """End any calls in progress."""
        for server in self.servers:
            server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _default_wait() -> float:
    text = os.environ.get(WAIT_VARIABLE) or str(DEFAULT_WAIT_SECONDS)
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{WAIT_VARIABLE} is {text!r}: expected a number of seconds")
