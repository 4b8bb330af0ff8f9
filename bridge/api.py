"""The public Python API; docs/python.md has examples. Only `Recognizer` imports onnx or onnxruntime."""

from typing import TYPE_CHECKING

from bridge.client.client import Client
from bridge.client.remote_model import RemoteModel
from bridge.client.remote_recognizer import RemoteRecognizer
from bridge.errors import BridgeError
from bridge.forward.request import Options, Utterance
from bridge.forward.transcript import Transcript, Word
from bridge.kaldi.readers import RandomAccessTable, read_alignments, read_matrices, read_vectors
from bridge.kaldi.writers import open_writer
from bridge.training import Corpus, FrameBatch, SequenceBatch

if TYPE_CHECKING:
    from bridge.asr.recognizer import Recognizer

__all__ = [
    "BridgeError",
    "Client",
    "Corpus",
    "FrameBatch",
    "Options",
    "RandomAccessTable",
    "Recognizer",
    "RemoteModel",
    "RemoteRecognizer",
    "SequenceBatch",
    "Transcript",
    "Utterance",
    "Word",
    "open_writer",
    "read_alignments",
    "read_matrices",
    "read_vectors",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import `Recognizer` only when it is asked for, so that a client of a server stays light."""
        if name != "Recognizer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from bridge.asr.recognizer import Recognizer

        return Recognizer
