"""The Python client. It imports neither onnx nor onnxruntime."""

import math
import os
from pathlib import Path
from typing import Self

from bridge.client.balancer import ServerChannel, choose_server
from bridge.client.job import ServerPool
from bridge.client.remote_model import RemoteModel
from bridge.client.remote_recognizer import RemoteRecognizer
from bridge.errors import InputError
from bridge.kaldi.text import printable
from bridge.model.folder import ModelFiles
from bridge.model.graph_id import graph_id
from bridge.model.source import ModelSource, open_source
from bridge.rpc.address import ENVIRONMENT_VARIABLE, default_address, parse_address
from bridge.rpc.credentials import Credentials
from bridge.rpc.model_key import ModelKey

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
        self,
        path: str | Path | None = None,
        feature_transform: str | Path | None = None,
        *,
        precision: str = "",
        name: str = "",
    ) -> RemoteModel:
        """The served model with the same content as a file or folder, or else with that name; by default, the only one.

        `name` is never taken for a file. A model that was not chosen by content follows the server's reloads.
        """
        return self._model(path, feature_transform, precision, name, for_words=False)

    def find(self, source: ModelSource, precision: str | None = None) -> RemoteModel:
        """The served model with exactly the weights of `source`; by default, at the server's precision."""
        return self._choose(ModelKey("", source.model_id, precision or "", source.name))

    def recognizer(
        self, path: str | Path | None = None, *, precision: str = "", name: str = "", is_one_job: bool = False
    ) -> RemoteRecognizer:
        """Speech recognition with a served model, chosen as by `model`. A folder's own graph must match too.

        With `is_one_job`, a recording fails if the server has reloaded the model since the first one.
        """
        return RemoteRecognizer(self._model(path, None, precision, name, for_words=True), is_one_job=is_one_job)

    def _model(
        self, path: str | Path | None, transform: str | Path | None, precision: str, name: str, *, for_words: bool
    ) -> RemoteModel:
        if path is None or (isinstance(path, str) and not transform and not os.path.exists(path)):
            return self._choose(ModelKey(printable(path or name), precision=precision))
        files, graph = ModelFiles.find(Path(path), None if transform is None else Path(transform)), ""
        if for_words and files.folder and files.folder.graph and os.path.isdir(path):
            graph = graph_id(files.folder.graph, files.folder.rescoring)
        with open_source(files.network, files.transform) as source:
            return self._choose(ModelKey(name, source.model_id, precision, source.name, graph), files.subsampling)

    def _choose(self, key: ModelKey, subsampling: int = 0) -> RemoteModel:
        server, info = choose_server(self.servers, key.find, self._wait)
        info.frame_subsampling_factor = subsampling or info.frame_subsampling_factor
        return RemoteModel(ServerPool(self.servers, self._wait, server), key, info, self._shared_memory)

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
