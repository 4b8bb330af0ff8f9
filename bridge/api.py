"""The public Python API; docs/python.md has examples. It imports neither onnx nor onnxruntime."""

from bridge.engine.request import Options, Utterance
from bridge.errors import BridgeError
from bridge.kaldi.readers import RandomAccessTable, read_matrices, read_vectors
from bridge.kaldi.writers import open_writer
from bridge.rpc.client import Client, RemoteModel

__all__ = [
    "BridgeError",
    "Client",
    "Options",
    "RandomAccessTable",
    "RemoteModel",
    "Utterance",
    "open_writer",
    "read_matrices",
    "read_vectors",
]
