"""The public Python API; docs/python.md has examples. It imports neither onnx nor onnxruntime."""

from bridge.client.client import Client
from bridge.client.remote_model import RemoteModel
from bridge.errors import BridgeError
from bridge.forward.request import Options, Utterance
from bridge.kaldi.readers import RandomAccessTable, read_alignments, read_matrices, read_vectors
from bridge.kaldi.writers import open_writer
from bridge.training import Corpus, FrameBatch, SequenceBatch

__all__ = [
    "BridgeError",
    "Client",
    "Corpus",
    "FrameBatch",
    "Options",
    "RandomAccessTable",
    "RemoteModel",
    "SequenceBatch",
    "Utterance",
    "open_writer",
    "read_alignments",
    "read_matrices",
    "read_vectors",
]
